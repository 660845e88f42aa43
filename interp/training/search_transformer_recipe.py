"""Training a Transformer to search. On the answer alone it does not learn in a laptop's time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.errors import require_between, require_count
from interp.legacy.hooks import editing
from interp.legacy.running import answer_logits, device_of
from interp.legacy.scoring import answer_loss
from interp.models.transformer.masks import Mask
from interp.models.transformer.versions import Model
from interp.tasks.search.layout import PAD, size_of
from interp.tasks.search.oracle import FAR, distance_matrix
from interp.tasks.search.task import SearchTask
from interp.training.recipe import TransformerRecipe

CHUNK = 16
"""Questions per backward pass: few enough for the activations to stay in the CPU's cache."""


@dataclass(frozen=True, kw_only=True)
class SearchTransformerRecipe(TransformerRecipe):
    """Adds a loss on reachability, orthogonal embeddings, and keys that start as the queries."""

    attention_dir: str = "bidirectional"
    decay: float = 0.3
    reach_weight: float = 12.0
    """The weight of the loss for naming each vertex's descendants and ancestors."""
    random_graphs: float = 0.33
    """The share of random graphs in a batch."""
    one_hot: bool = False
    """Fixed one-hot embeddings and read-out, as in the benchmark authors' model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("random_graphs", self.random_graphs, 0, 1)
        require_between("reach_weight", self.reach_weight, 0, math.inf)
        require_count("n_layers", self.n_layers)
        # Each token, and each position or each triple and place in it, has a direction of its own.
        positions = self.task.seq_len if self.one_hot else size_of(self.task.seq_len) + 8
        require_count("d_model", self.d_model, least=len(self.task.vocab) + positions)

    @classmethod
    def authors(cls, vertices: int, hidden: int = 16, **changes: Any) -> "SearchTransformerRecipe":
        """The shape of Saparov et al.: one head, width 4V + 10 + hidden, MLPs as wide."""
        width = 4 * vertices + 10 + hidden
        shape: dict[str, Any] = {"n_layers": 6, "n_heads": 1, "d_model": width, "d_mlp": width}
        masks = (Mask("padding-keys", token=vertices + PAD),)
        return cls(
            task=SearchTask(vertices), masks=masks, act_fn="relu", one_hot=True, **shape | changes
        )

    def initial_weights(self, generator: torch.Generator) -> dict[str, Tensor]:
        weights = super().initial_weights(generator)
        for layer in range(self.n_layers):
            weights[f"blocks.{layer}.attn.W_K"] = weights[f"blocks.{layer}.attn.W_Q"].clone()
        tokens, length, width = len(self.task.vocab), self.task.seq_len, self.d_model
        if self.one_hot:
            eye = torch.eye(width)
            fixed = {"embed.W_E": eye[:tokens], "pos_embed.W_pos": eye[-length:]}
            return weights | fixed | {"unembed.W_U": eye[:, :tokens]}
        counts = [tokens, size_of(length), 3, 5]
        directions = nn.init.orthogonal_(torch.empty(sum(counts), width), generator=generator)
        token, triple, place, query = (F.normalize(directions) * width**0.5).split(counts)
        in_edges = (0.8 * triple[:, None] + 0.6 * place).flatten(0, 1)
        # Layer 0 starts by attending within each edge. Left to chance, many runs never find that.
        places = torch.cat([triple, query])
        within = 2.2 * places.T @ places / width @ weights["blocks.0.attn.W_Q"]
        weights |= {"blocks.0.attn.W_Q": within, "blocks.0.attn.W_K": within.clone()}
        return weights | {"embed.W_E": token, "pos_embed.W_pos": torch.cat([in_edges, query])}

    def build(self, generator: torch.Generator) -> Model:
        model = super().build(generator)
        for part in (model.embed, model.pos_embed, model.unembed) if self.one_hot else ():
            part.requires_grad_(False)
        return model

    def helpers(self, generator: torch.Generator) -> nn.ParameterDict:
        names = 2 * (size_of(self.task.seq_len) + 1)
        probe = torch.randn(names, self.d_model, generator=generator) * 0.1 * self.d_model**-0.5
        return nn.ParameterDict({"probe": probe, "probe_bias": torch.full((names,), -2.0)})

    def batch(self, step: int, generator: torch.Generator) -> Int[Tensor, "batch pos"]:
        random = int(self.batch_size * self.random_graphs)
        graphs = SearchTask(size_of(self.task.seq_len), "random").draw(random, generator)
        return torch.cat([self.task.draw(self.batch_size - random, generator), graphs])

    def losses(
        self, model: Model, helpers: nn.ParameterDict, step: int, generator: torch.Generator
    ) -> Iterator[Float[Tensor, ""]]:
        size, device = size_of(self.task.seq_len), device_of(model)
        states: list[Tensor] = []
        for chunk in self.batch(step, generator).split(CHUNK):
            answers, reach = self.task.answers(chunk), distance_matrix(chunk) < FAR
            rows, positions = (chunk <= size).nonzero(as_tuple=True)
            related = torch.cat([reach, reach.mT], dim=-1)[rows, chunk[rows, positions]]
            with (
                editing(model, {f"blocks.{self.n_layers - 1}.hook_resid_post": states.append}),
                torch.autocast(device.type, torch.bfloat16, enabled=_has_fast_bfloat16(device)),
            ):
                logits = answer_logits(model, chunk.to(device), answers)
            final = F.layer_norm(states.pop()[rows, positions].float(), (self.d_model,))
            guess = F.linear(final, helpers["probe"], helpers["probe_bias"])
            reach_loss = F.binary_cross_entropy_with_logits(guess, related.to(guess))
            loss = answer_loss(logits.float(), answers.valid.to(device)).mean()
            yield (loss + self.reach_weight * reach_loss) * len(chunk) / self.batch_size


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported()
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
