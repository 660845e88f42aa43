"""What a `HookedTransformer` and a `TransformerBridge` both offer, as a type for mypy.

TransformerLens's own classes cannot serve: they differ between its versions, and share no base.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from interp.models.vocabulary import Tokenizer


class Config(Protocol):
    """The fields that are read by name. `config_fields` classifies them all."""

    n_layers: int
    n_heads: int
    n_ctx: int
    d_model: int
    d_head: int
    dtype: torch.dtype
    eps: float
    act_fn: str | None
    attn_only: bool
    attention_dir: str
    normalization_type: str | None
    final_rms: bool
    parallel_attn_mlp: bool
    positional_embedding_type: str
    rotary_base: float
    window_size: int | None
    scale_attn_by_inverse_layer_idx: bool
    ungroup_grouped_query_attention: bool
    default_prepend_bos: bool


class PaddingTokenizer(Tokenizer, Protocol):
    pad_token_id: int | None
    bos_token_id: int | None
    padding_side: str


if TYPE_CHECKING:

    class Embed(nn.Module):
        W_E: Tensor

    class Unembed(nn.Module):
        W_U: Tensor

    class Transformer(nn.Module):
        cfg: Config
        embed: Embed
        pos_embed: nn.Module
        blocks: Sequence[Any]
        """Their parts differ from one architecture to the next, and `modules` reads them."""
        unembed: Unembed
        tokenizer: PaddingTokenizer | None
        original_model: nn.Module
        """Only in a bridge."""

        def to_tokens(self, text: str, *, truncate: bool) -> Tensor: ...

        def process_weights_(self, **options: bool) -> None:
            """Only in a HookedTransformer."""

        def enable_compatibility_mode(self, **options: bool) -> None:
            """Only in a bridge."""

else:
    Transformer = nn.Module
