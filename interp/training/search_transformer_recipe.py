"""Training a Transformer to search. On the answer alone it does not learn in a laptop's time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.errors import require_between, require_count
from interp.models.family import Family, Model, Weights, family_of
from interp.models.hooks import Activations, recorders
from interp.models.scoring import answer_logits, answer_loss
from interp.models.transformer.interface import Transformer
from interp.models.transformer.masks import Mask
from interp.models.transformer.sites import Hook
from interp.tasks.base import Answers
from interp.tasks.search.layout import PAD, length_at, size_of, vocabulary
from interp.tasks.search.oracle import FAR, distance_matrix
from interp.tasks.search.task import SearchTask
from interp.training.transformer_recipe import TransformerRecipe

CHUNK = 16
"""Questions per backward pass: few enough for the activations to stay in the CPU's cache."""

EDGE_TOKENS = 3
"""An edge is written `E u v`."""
QUERY_TOKENS = 5
"""After the edges comes `Q s g P s`."""
EDGE_WEIGHT = 0.8
PLACE_WEIGHT = 0.6
"""A position starts as a mix of its edge and its place in that edge. The squares add up to 1."""
SAME_EDGE_GAIN = 2.2
"""The scale of layer 0's first queries and keys, which read only the edge."""
PROBE_GAIN = 0.1
PROBE_BIAS = -2.0
"""The probe starts by guessing that most pairs of vertices are not related."""


@dataclass(frozen=True, kw_only=True)
class SearchTransformerRecipe(TransformerRecipe):
    """Adds a loss on reachability, orthogonal embeddings, and keys that start as the queries.

    Attributes:
        reach_weight: The weight of the loss for naming each vertex's descendants and ancestors.
        random_graphs: The share of random graphs in a batch.
        one_hot: Whether the embeddings and the read-out are fixed and one-hot, as in the
            benchmark authors' model.
    """

    batch_size: int = 128
    attention_dir: str = "bidirectional"
    decay: float = 0.3
    reach_weight: float = 12.0
    random_graphs: float = 0.33
    one_hot: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("random_graphs", self.random_graphs, 0, 1)
        require_between("reach_weight", self.reach_weight, 0, math.inf)
        require_count("n_layers", self.n_layers)
        # Each token, and each position or each edge and place in it, has a direction of its own.
        if self.one_hot:
            for_positions = self.task.seq_len
        else:
            for_positions = self._size + EDGE_TOKENS + QUERY_TOKENS
        require_count("d_model", self.d_model, least=len(self.task.vocab) + for_positions)

    @classmethod
    def authors(cls, vertices: int, hidden: int = 16, **changes: Any) -> Self:
        """The shape of Saparov et al.: one head, fixed one-hot embeddings, and MLPs as wide.

        >>> SearchTransformerRecipe.authors(5).d_model
        46

        Args:
            vertices: The size V of the questions.
            hidden: The width beyond the 4V + 10 that the tokens and the positions take.
            **changes: Other fields of the recipe.

        Returns:
            A recipe for `interp.train`.
        """
        width = length_at(vertices) + len(vocabulary(vertices)) + hidden
        shape: dict[str, Any] = {"n_layers": 6, "n_heads": 1, "d_model": width, "d_mlp": width}
        return cls(
            task=SearchTask(vertices),
            masks=(Mask("padding-keys", token=vertices + PAD),),
            act_fn="relu",
            one_hot=True,
            **(shape | changes),
        )

    @property
    def _size(self) -> int:
        """V: the number of names, and of edges that fit."""
        return size_of(self.task.seq_len)

    def initial_weights(self, generator: torch.Generator) -> Weights:
        weights = super().initial_weights(generator)
        if self.one_hot:
            weights |= self._one_hot_weights()
        else:
            weights |= self._orthogonal_weights(weights["blocks.0.attn.W_Q"], generator)
        for layer in range(self.n_layers):
            weights[f"blocks.{layer}.attn.W_K"] = weights[f"blocks.{layer}.attn.W_Q"].clone()
        return weights

    def _one_hot_weights(self) -> Weights:
        """The tokens take the first coordinates of the stream, and the positions the last."""
        n_tokens = len(self.task.vocab)
        identity = torch.eye(self.d_model)
        return {
            "embed.W_E": identity[:n_tokens],
            "pos_embed.W_pos": identity[-self.task.seq_len :],
            "unembed.W_U": identity[:, :n_tokens],
        }

    def _orthogonal_weights(
        self, random_W_Q: Float[Tensor, "head d_model d_head"], generator: torch.Generator
    ) -> Weights:
        """Embeddings made of orthogonal directions, and layer 0's queries to go with them."""
        counts = [len(self.task.vocab), self._size, EDGE_TOKENS, QUERY_TOKENS]
        directions = _orthogonal_directions(sum(counts), self.d_model, generator)
        tokens, edges, places, query = directions.split(counts)
        in_edges = EDGE_WEIGHT * edges[:, None] + PLACE_WEIGHT * places
        in_edges = rearrange(in_edges, "edge place d_model -> (edge place) d_model")
        # Layer 0 starts by attending within each edge. Left to chance, many runs never find that.
        groups = torch.cat([edges, query])
        onto_groups = SAME_EDGE_GAIN * groups.T @ groups / self.d_model
        return {
            "embed.W_E": tokens,
            "pos_embed.W_pos": torch.cat([in_edges, query]),
            "blocks.0.attn.W_Q": onto_groups @ random_W_Q,
        }

    def build(self, generator: torch.Generator) -> Transformer:
        model = super().build(generator)
        if self.one_hot:
            for part in (model.embed, model.pos_embed, model.unembed):
                part.requires_grad_(False)
        return model

    def helpers(self, generator: torch.Generator) -> nn.ParameterDict:
        """A linear probe, which says of each id whether it is a descendant, and an ancestor."""
        n_guesses = 2 * (self._size + 1)
        noise = torch.randn(n_guesses, self.d_model, generator=generator)
        probe = noise * PROBE_GAIN * self.d_model**-0.5
        bias = torch.full((n_guesses,), PROBE_BIAS)
        return nn.ParameterDict({"probe": probe, "probe_bias": bias})

    def batch(self, step: int, generator: torch.Generator) -> Int[Tensor, "batch pos"]:
        n_random = int(self.batch_size * self.random_graphs)
        random_graphs = SearchTask(self._size, "random").draw(n_random, generator)
        own = self.task.draw(self.batch_size - n_random, generator)
        return torch.cat([own, random_graphs])

    def losses(
        self, model: Model, helpers: nn.ParameterDict, step: int, generator: torch.Generator
    ) -> Iterator[Float[Tensor, ""]]:
        family = family_of(model, self.task)
        for toks in self.batch(step, generator).split(CHUNK):
            answers = self.task.answers(toks)
            logits, stream = self._logits_and_last_stream(family, toks, answers)
            reach_loss = self._reach_loss(helpers, toks, stream)
            loss = answer_loss(logits.float(), answers.valid.to(family.device)).mean()
            yield (loss + self.reach_weight * reach_loss) * len(toks) / self.batch_size

    def _logits_and_last_stream(
        self, family: Family, toks: Int[Tensor, "batch pos"], answers: Answers
    ) -> tuple[Float[Tensor, "answer out"], Float[Tensor, "batch pos d_model"]]:
        site = Hook.RESID_POST.at(self.n_layers - 1)
        device = family.device
        activations: Activations = {}
        with (
            family.hooks.editing(recorders([site], activations)),
            torch.autocast(device.type, torch.bfloat16, enabled=_has_fast_bfloat16(device)),
        ):
            logits = answer_logits(family, toks, answers)
        return logits, activations[site]

    def _reach_loss(
        self,
        helpers: nn.ParameterDict,
        toks: Int[Tensor, "batch pos"],
        stream: Float[Tensor, "batch pos d_model"],
    ) -> Float[Tensor, ""]:
        """How badly the probe reads a vertex's descendants and ancestors at each of its names."""
        descendants = distance_matrix(toks) < FAR
        ancestors = rearrange(descendants, "batch u v -> batch v u")
        is_name = toks <= self._size
        rows, positions = is_name.nonzero(as_tuple=True)
        names = toks[rows, positions]
        related = torch.cat([descendants, ancestors], dim=-1)[rows, names]
        states = F.layer_norm(stream[rows, positions].float(), (self.d_model,))
        guesses = F.linear(states, helpers["probe"], helpers["probe_bias"])
        return F.binary_cross_entropy_with_logits(guesses, related.to(guesses))


def _orthogonal_directions(
    count: int, width: int, generator: torch.Generator
) -> Float[Tensor, "count width"]:
    """Random vectors at right angles to each other, whose entries are about 1 in size."""
    directions = nn.init.orthogonal_(torch.empty(count, width), generator=generator)
    return F.normalize(directions) * width**0.5


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported()
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
