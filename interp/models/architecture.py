"""The shape of a Transformer, in HookedTransformer's terms and weight layout."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from interp.errors import CheckpointError, InputError, require_count, unknown

CHOICES: dict[str, tuple[Any, ...]] = {
    "normalization_type": ("LN", "LNPre", "RMS", "RMSPre", None),
    "attention_dir": ("causal", "bidirectional"),
    "positional_embedding_type": ("standard", "rotary"),
    "act_fn": ("relu", "gelu", "gelu_new", "silu", None),
}
MAX_LAYERS, MAX_CONTEXT = 256, 16_384


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Fields mean what they mean in `HookedTransformerConfig`. No `d_mlp` means no MLPs."""

    n_layers: int
    n_heads: int
    d_model: int
    d_head: int
    d_vocab: int
    d_vocab_out: int
    n_ctx: int
    d_mlp: int | None = None
    act_fn: str | None = None
    normalization_type: str | None = "LN"
    attention_dir: str = "causal"
    positional_embedding_type: str = "standard"
    rotary_dim: int | None = None
    rotary_base: int = 10_000
    rotary_adjacent_pairs: bool = False
    eps: float = 1e-5

    def __post_init__(self) -> None:
        for name in ("n_heads", "d_model", "d_head", "d_vocab", "d_vocab_out", "n_ctx"):
            require_count(name, getattr(self, name))
        require_count("n_layers", self.n_layers, least=0)
        if self.n_layers > MAX_LAYERS or self.n_ctx > MAX_CONTEXT:
            raise InputError(
                f"{self.n_layers} layers and {self.n_ctx} positions are past the limits of "
                f"{MAX_LAYERS} and {MAX_CONTEXT}."
            )
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(name, getattr(self, name), choices)
        if self.d_mlp and not self.act_fn:
            raise InputError("A model with MLPs needs act_fn: relu, gelu, gelu_new or silu.")
        if not 0 <= self.eps < 1:
            raise InputError(f"eps must be from 0 to 1, got {self.eps}.")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of every weight."""
        width, heads, d_head = self.d_model, self.n_heads, self.d_head
        norm = {"LN": "wb", "RMS": "w"}.get(self.normalization_type or "", "")
        block: dict[str, tuple[int, ...]] = {f"ln1.{part}": (width,) for part in norm}
        for side in "QKV":
            block |= {f"attn.W_{side}": (heads, width, d_head), f"attn.b_{side}": (heads, d_head)}
        block |= {"attn.W_O": (heads, d_head, width), "attn.b_O": (width,)}
        if self.d_mlp:
            block |= {f"ln2.{part}": (width,) for part in norm}
            block |= {"mlp.W_in": (width, self.d_mlp), "mlp.b_in": (self.d_mlp,)}
            block |= {"mlp.W_out": (self.d_mlp, width), "mlp.b_out": (width,)}
        shapes: dict[str, tuple[int, ...]] = {"embed.W_E": (self.d_vocab, width)}
        if self.positional_embedding_type == "standard":
            shapes["pos_embed.W_pos"] = (self.n_ctx, width)
        for layer in range(self.n_layers):
            shapes |= {f"blocks.{layer}.{name}": shape for name, shape in block.items()}
        shapes |= {f"ln_final.{part}": (width,) for part in norm}
        return shapes | {
            "unembed.W_U": (width, self.d_vocab_out),
            "unembed.b_U": (self.d_vocab_out,),
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], **given: Any) -> "Architecture":
        """Read the shapes. `given` supplies what they cannot tell."""
        for key, ndim in (("embed.W_E", 2), ("blocks.0.attn.W_Q", 3), ("unembed.W_U", 2)):
            if key not in state or state[key].ndim != ndim:
                raise CheckpointError(
                    f"it is not a HookedTransformer state dict: expected a weight {key!r} with "
                    f"{ndim} axes, and found the keys {list(state)[:4]}"
                )
        for name in given:
            if name not in cls.__dataclass_fields__:
                raise unknown("architecture argument", name, cls.__dataclass_fields__)
        n_heads, d_model, d_head = state["blocks.0.attn.W_Q"].shape
        read: dict[str, Any] = {
            "n_layers": sum(bool(re.fullmatch(r"blocks\.\d+\.attn\.W_Q", key)) for key in state),
            "n_heads": n_heads,
            "d_model": d_model,
            "d_head": d_head,
            "d_vocab": len(state["embed.W_E"]),
            "d_vocab_out": state["unembed.W_U"].shape[1],
        }
        untold = {}
        if "blocks.0.mlp.W_in" in state:
            read["d_mlp"] = state["blocks.0.mlp.W_in"].shape[-1]
            untold["act_fn"] = "relu, gelu, gelu_new or silu"
        if "ln_final.w" in state:
            read["normalization_type"] = "LN" if "ln_final.b" in state else "RMS"
        else:
            untold["normalization_type"] = "LNPre if LayerNorm was folded, RMSPre, or None"
        if "pos_embed.W_pos" in state:
            read["n_ctx"] = len(state["pos_embed.W_pos"])
        elif "blocks.0.attn.rotary_sin" in state:
            read["n_ctx"], read["rotary_dim"] = state["blocks.0.attn.rotary_sin"].shape
            read["positional_embedding_type"] = "rotary"
            untold |= {"rotary_base": "often 10000", "rotary_adjacent_pairs": "True or False"}
        else:
            raise CheckpointError("it has neither learned nor rotary positions")
        if missing := [f"{name} ({hint})" for name, hint in untold.items() if name not in given]:
            raise CheckpointError(f"its shapes do not tell {' or '.join(missing)}; pass that too")
        return cls(**read | given)


def require_weights(weights: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """List every way in which `weights` differ from the expected ones."""
    faults = [f"{name} is missing" for name in shapes if name not in weights]
    for name, weight in weights.items():
        if name not in shapes:
            faults.append(f"{name} is not part of this architecture")
        elif weight.shape != shapes[name]:
            faults.append(f"{name} has shape {list(weight.shape)}, not {list(shapes[name])}")
        elif not weight.is_floating_point():
            faults.append(f"{name} has type {weight.dtype}, not a floating-point one")
        elif not weight.double().isfinite().all():
            faults.append(f"{name} holds NaN or infinite values")
    if faults:
        more = f"; and {len(faults) - 6} more" if len(faults) > 6 else ""
        raise CheckpointError("; ".join(faults[:6]) + more)
