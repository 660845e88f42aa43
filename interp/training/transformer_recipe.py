"""Training a small Transformer on any task."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from interp.errors import InputError, require_between, require_count, unknown
from interp.limits import require_memory
from interp.models.family import Weights
from interp.models.transformer.architecture import CHOICES, Architecture
from interp.models.transformer.building import build_transformer
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.interface import Transformer
from interp.models.transformer.masks import Mask, attach_masks
from interp.training import fast_steps  # noqa: F401  # Importing it registers it.
from interp.training.recipe import Recipe, is_hidden_matrix, optional

BYTES_PER_WEIGHT = 16
"""With its gradient and the optimizer's state."""
_EMBEDDINGS_AND_READ_OUTS = ("embed", "tok", "pos", "head.")
"""Parts of their names, under either TransformerLens version."""


@dataclass(frozen=True, kw_only=True)
class TransformerRecipe(Recipe):
    """A Transformer sized for any task. The defaults are the first-unique model's.

    Attributes:
        n_layers: How many blocks.
        n_heads: The heads in each.
        d_model: The width of the residual stream.
        d_mlp: The neurons in each MLP, or None for attention only.
        act_fn: The MLPs' activation function.
        attention_dir: "causal" or "bidirectional".
        masks: Further limits on what attention sees.
        d_head: The width of a head. Default: the heads share `d_model` equally.
        n_key_value_heads: How many sets of keys and values the heads share. Default: one each.
        gated_mlp: Whether the MLPs are gated.
        parallel_attn_mlp: Whether an MLP reads the stream from before its layer's attention.
        normalization_type: "LN", "RMS", either with "Pre" for no gain and bias, or None.
        positional_embedding_type: "standard" for learned ones, "rotary", "alibi" or "shortformer".
        rotary_dim: How many of a head's coordinates turn. Default: all.
        embedding_std: The size of each entry of a new embedding.
        matrix_gain: The size of a new matrix's outputs, for inputs of size 1.
    """

    n_layers: int = 2
    n_heads: int = 3
    d_model: int = 42
    d_mlp: int | None = None
    act_fn: str = "gelu"
    attention_dir: str = "causal"
    masks: tuple[Mask, ...] = ()
    d_head: int | None = optional(None)
    n_key_value_heads: int | None = optional(None)
    gated_mlp: bool = optional(False)
    parallel_attn_mlp: bool = optional(False)
    normalization_type: str | None = optional("LN")
    positional_embedding_type: str = optional("standard")
    rotary_dim: int | None = optional(None)
    embedding_std: float = optional(0.5)
    matrix_gain: float = optional(0.8)

    @property
    def architecture(self) -> Architecture:
        require_count("n_heads", self.n_heads)
        if self.act_fn not in CHOICES["act_fn"]:
            raise unknown("act_fn", self.act_fn, filter(None, CHOICES["act_fn"]))
        require_count("d_model", self.d_model, least=self.n_heads if self.d_head is None else 1)
        if not self.d_mlp and (self.gated_mlp or self.parallel_attn_mlp):
            raise InputError("gated_mlp and parallel_attn_mlp are about MLPs, so set d_mlp too.")
        d_head = self.d_model // self.n_heads if self.d_head is None else self.d_head
        return Architecture(
            n_layers=self.n_layers,
            n_heads=self.n_heads,
            d_model=self.d_model,
            d_head=d_head,
            n_key_value_heads=self.n_key_value_heads,
            d_mlp=self.d_mlp,
            act_fn=self.act_fn if self.d_mlp else None,
            gated_mlp=self.gated_mlp,
            parallel_attn_mlp=self.parallel_attn_mlp,
            normalization_type=self.normalization_type,
            positional_embedding_type=self.positional_embedding_type,
            rotary_dim=self._turned_width(d_head),
            attention_dir=self.attention_dir,
            d_vocab=len(self.task.vocab),
            d_vocab_out=len(self.task.outputs),
            n_ctx=self.task.seq_len,
        )

    def _turned_width(self, d_head: int) -> int | None:
        if self.positional_embedding_type != "rotary":
            if self.rotary_dim is not None:
                raise InputError("rotary_dim needs positional_embedding_type='rotary'.")
            return None
        width = d_head - d_head % 2 if self.rotary_dim is None else self.rotary_dim
        if width % 2 or not 2 <= width <= d_head:
            raise InputError(f"rotary_dim must be even, from 2 to d_head = {d_head}; got {width}.")
        return width

    def initial_weights(self, generator: torch.Generator) -> Weights:
        """The untrained weights, under HookedTransformer's names."""
        require_between("embedding_std", self.embedding_std, 0, math.inf)
        require_between("matrix_gain", self.matrix_gain, 0, math.inf)
        shapes = self.architecture.shapes()
        size = BYTES_PER_WEIGHT * sum(math.prod(shape) for shape in shapes.values())
        require_memory("Training this model", size, "Lower d_model, d_mlp or n_layers.")
        return {
            name: self._initial_weight(name, shape, generator) for name, shape in shapes.items()
        }

    def build(self, generator: torch.Generator) -> Transformer:
        model = build_transformer(self.architecture, self.initial_weights(generator))
        attach_masks(model, self.masks)
        return model

    def _initial_weight(
        self, name: str, shape: tuple[int, ...], generator: torch.Generator
    ) -> Tensor:
        kind = name.rpartition(".")[2]
        if kind == "w":  # A norm's gain.
            return torch.ones(shape)
        if not kind.startswith("W_"):  # A bias.
            return torch.zeros(shape)
        noise = torch.randn(shape, generator=generator)
        if kind in ("W_E", "W_pos"):
            return noise * self.embedding_std
        # The last axis is the output. W_O adds up all the heads, and the others read one axis.
        n_inputs = math.prod(shape[:-1]) if kind == "W_O" else shape[-2]
        return noise * (self.matrix_gain * n_inputs**-0.5)


@is_hidden_matrix.register
def _is_hidden_in_transformer(family: TransformerFamily, name: str) -> bool:
    is_bias = name.rpartition(".")[2].startswith("b_")  # One for each head makes a matrix.
    return not is_bias and not any(part in name for part in _EMBEDDINGS_AND_READ_OUTS)
