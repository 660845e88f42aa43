"""Training a small Transformer on any task."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from interp.errors import require_count, unknown
from interp.limits import require_memory
from interp.models.family import Weights
from interp.models.transformer.architecture import CHOICES, Architecture
from interp.models.transformer.building import build_transformer
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.interface import Transformer
from interp.models.transformer.masks import Mask, attach_masks
from interp.training.recipe import Recipe, is_hidden_matrix

BYTES_PER_WEIGHT = 16
"""With its gradient and the optimizer's state."""
EMBEDDING_STD = 0.5
MATRIX_GAIN = 0.8
"""The size of a new matrix's outputs, for inputs of size 1."""
_EMBEDDINGS_AND_READ_OUTS = ("embed", "tok", "pos", "head.")
"""Parts of their names, under either TransformerLens version."""


@dataclass(frozen=True, kw_only=True)
class TransformerRecipe(Recipe):
    """A Transformer sized for any task. The defaults are the first-unique model's.

    Attributes:
        n_layers: How many blocks.
        n_heads: The heads in each, which share the width equally.
        d_model: The width of the residual stream.
        d_mlp: The neurons in each MLP, or None for attention only.
        act_fn: The MLPs' activation function.
        attention_dir: "causal" or "bidirectional".
        masks: Further limits on what attention sees.
    """

    n_layers: int = 2
    n_heads: int = 3
    d_model: int = 42
    d_mlp: int | None = None
    act_fn: str = "gelu"
    attention_dir: str = "causal"
    masks: tuple[Mask, ...] = ()

    @property
    def architecture(self) -> Architecture:
        require_count("n_heads", self.n_heads)
        if self.act_fn not in CHOICES["act_fn"]:
            raise unknown("act_fn", self.act_fn, filter(None, CHOICES["act_fn"]))
        require_count("d_model", self.d_model, least=self.n_heads)
        return Architecture(
            n_layers=self.n_layers,
            n_heads=self.n_heads,
            d_model=self.d_model,
            d_head=self.d_model // self.n_heads,
            d_mlp=self.d_mlp,
            act_fn=self.act_fn if self.d_mlp else None,
            attention_dir=self.attention_dir,
            d_vocab=len(self.task.vocab),
            d_vocab_out=len(self.task.outputs),
            n_ctx=self.task.seq_len,
        )

    def initial_weights(self, generator: torch.Generator) -> Weights:
        """The untrained weights, under HookedTransformer's names."""
        shapes = self.architecture.shapes()
        size = BYTES_PER_WEIGHT * sum(math.prod(shape) for shape in shapes.values())
        require_memory("Training this model", size, "Lower d_model, d_mlp or n_layers.")
        return {name: _initial_weight(name, shape, generator) for name, shape in shapes.items()}

    def build(self, generator: torch.Generator) -> Transformer:
        model = build_transformer(self.architecture, self.initial_weights(generator))
        attach_masks(model, self.masks)
        return model


def _initial_weight(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    kind = name.rpartition(".")[2]
    if kind == "w":  # A norm's gain.
        return torch.ones(shape)
    if not kind.startswith("W_"):  # A bias.
        return torch.zeros(shape)
    noise = torch.randn(shape, generator=generator)
    if kind in ("W_E", "W_pos"):
        return noise * EMBEDDING_STD
    # The last axis is the output. W_O adds up all the heads, and the others read one axis.
    n_inputs = math.prod(shape[:-1]) if kind == "W_O" else shape[-2]
    return noise * (MATRIX_GAIN * n_inputs**-0.5)


@is_hidden_matrix.register
def _is_hidden_in_transformer(family: TransformerFamily, name: str) -> bool:
    is_bias = name.rpartition(".")[2].startswith("b_")  # One for each head makes a matrix.
    return not is_bias and not any(part in name for part in _EMBEDDINGS_AND_READ_OUTS)
