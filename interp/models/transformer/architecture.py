"""Everything that decides what a Transformer computes, in HookedTransformer's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields
from typing import Any

from interp.errors import InputError, require_count, unknown

CHOICES: dict[str, tuple[Any, ...]] = {
    "normalization_type": ("LN", "LNPre", "RMS", "RMSPre", None),
    "attention_dir": ("causal", "bidirectional"),
    "positional_embedding_type": ("standard", "rotary", "shortformer", "alibi"),
    "act_fn": (
        *("relu", "relu2", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
        *("silu", "solu", "solu_ln", "xielu", None),
    ),
}
MAX_LAYERS = 256
MAX_CONTEXT = 16_384
OFF = -1.0
"""How TransformerLens says that a scale or a cap is not set."""

Number = int | float
Shapes = dict[str, tuple[int, ...]]
Fields = dict[str, Any]
"""Some of a config's fields, by name."""
Windows = Sequence[int | None]
"""For each layer, how many positions a query sees; or None where it sees them all."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Fields and defaults are `HookedTransformerConfig`'s. No `d_mlp` means no MLPs.

    Checkpoints leave out the fields that are at their defaults, so a default must never change.
    """

    n_layers: int
    n_heads: int
    d_model: int
    d_head: int
    d_vocab: int
    d_vocab_out: int
    n_ctx: int
    n_key_value_heads: int | None = None

    d_mlp: int | None = None
    act_fn: str | None = None
    gated_mlp: bool = False
    parallel_attn_mlp: bool = False

    normalization_type: str | None = "LN"
    final_rms: bool = False
    post_embedding_ln: bool = False
    eps: Number = 1e-5

    attention_dir: str = "causal"
    use_local_attn: bool = False
    window_size: int | None = None
    attn_types: Sequence[str] | None = None
    use_attn_scale: bool = True
    attn_scale: Number = OFF
    scale_attn_by_inverse_layer_idx: bool = False
    attn_scores_soft_cap: Number = OFF
    output_logits_soft_cap: Number = OFF

    positional_embedding_type: str = "standard"
    rotary_dim: int | None = None
    rotary_base: Number = 10_000
    rotary_adjacent_pairs: bool = False

    rare: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `config_fields.RARE` that are set. Only TransformerLens 3 builds those."""

    def __post_init__(self) -> None:
        self._check_sizes()
        self._check_types()
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(name, getattr(self, name), choices)
        if self.d_mlp and not self.act_fn:
            raise InputError("A model with MLPs needs act_fn, such as relu or gelu.")
        if not 0 <= self.eps < 1:
            raise InputError(f"eps must be from 0 to 1, got {self.eps}.")
        if self.attn_scale != OFF and not self.attn_scale > 0:
            raise InputError(f"attn_scale must be above 0, got {self.attn_scale}.")
        if self.use_local_attn:
            self._check_windows()

    def _check_windows(self) -> None:
        require_count("window_size", self.window_size)
        kinds = list(self.attn_types or ())[: self.n_layers]
        if len(kinds) < self.n_layers or not set(kinds) <= {"global", "local"}:
            raise InputError(
                f"attn_types must be 'global' or 'local' for each of {self.n_layers} layers, "
                f"got {self.attn_types!r}."
            )

    def _check_sizes(self) -> None:
        for name in ("n_heads", "d_model", "d_head", "d_vocab", "d_vocab_out", "n_ctx"):
            require_count(name, getattr(self, name))
        require_count("n_layers", self.n_layers, least=0)
        if self.n_layers > MAX_LAYERS or self.n_ctx > MAX_CONTEXT:
            raise InputError(
                f"{self.n_layers} layers and {self.n_ctx} positions are past the limits of "
                f"{MAX_LAYERS} and {MAX_CONTEXT}."
            )
        require_count("d_mlp", self.d_mlp or 0, least=0)
        if self.n_key_value_heads is not None:
            require_count("n_key_value_heads", self.n_key_value_heads)
            if self.n_heads % self.n_key_value_heads:
                raise InputError(
                    f"{self.n_heads} heads cannot share {self.n_key_value_heads} key heads evenly."
                )

    def _check_types(self) -> None:
        """Text such as "false" would otherwise count as true."""
        for each in fields(self):
            value = getattr(self, each.name)
            if each.type is bool and not isinstance(value, bool):
                raise InputError(f"{each.name} must be True or False, got {value!r}.")
            if each.type is Number and not isinstance(value, Number):
                raise InputError(f"{each.name} must be a number, got {value!r}.")

    def attention_scale(self, layer: int) -> float:
        """What a layer divides its query-key products by."""
        scale = self.d_head**0.5 if self.attn_scale == OFF else self.attn_scale
        if not self.use_attn_scale:
            scale = 1.0
        if self.scale_attn_by_inverse_layer_idx:
            scale *= layer + 1
        return float(scale)

    def window(self, layer: int) -> int | None:
        """How many positions a layer's query sees, its own included; or None for all of them."""
        if self.use_local_attn and self.attn_types and self.attention_dir == "causal":
            return self.window_size if self.attn_types[layer] == "local" else None
        return None

    def settings(self) -> Fields:
        """The fields that are not at their defaults."""
        values = asdict(self)
        for each in fields(self):
            default = each.default if each.default_factory is MISSING else each.default_factory()
            if values[each.name] == default:
                del values[each.name]
        return values

    def shapes(self) -> Shapes:
        """The name and shape of every weight, for an architecture with nothing `rare`."""
        width = self.d_model
        norm = self.normalization_type
        shapes: Shapes = {"embed.W_E": (self.d_vocab, width)}
        if self.post_embedding_ln:
            shapes |= _norm_shapes("embed.ln", "LN", width)
        if self.positional_embedding_type != "rotary":  # ALiBi has the weight, and never reads it.
            shapes["pos_embed.W_pos"] = (self.n_ctx, width)
        block = _norm_shapes("ln1", norm, width) | self._attention_shapes() | self._mlp_shapes()
        for layer in range(self.n_layers):
            shapes |= {f"blocks.{layer}.{name}": shape for name, shape in block.items()}
        final_norm = "RMS" if self.final_rms and norm == "LN" else norm
        shapes |= _norm_shapes("ln_final", final_norm, width)
        shapes["unembed.W_U"] = (width, self.d_vocab_out)
        shapes["unembed.b_U"] = (self.d_vocab_out,)
        return shapes

    def _attention_shapes(self) -> Shapes:
        key_heads = self.n_key_value_heads or self.n_heads
        shapes: Shapes = {}
        for side, heads in (("Q", self.n_heads), ("K", key_heads), ("V", key_heads)):
            shapes[f"attn.W_{side}"] = (heads, self.d_model, self.d_head)
            shapes[f"attn.b_{side}"] = (heads, self.d_head)
        shapes["attn.W_O"] = (self.n_heads, self.d_head, self.d_model)
        shapes["attn.b_O"] = (self.d_model,)
        return shapes

    def _mlp_shapes(self) -> Shapes:
        if not self.d_mlp:
            return {}
        shapes = _norm_shapes("ln2", self.normalization_type, self.d_model)
        shapes |= {"mlp.W_in": (self.d_model, self.d_mlp), "mlp.b_in": (self.d_mlp,)}
        shapes |= {"mlp.W_out": (self.d_mlp, self.d_model), "mlp.b_out": (self.d_model,)}
        if self.gated_mlp:
            shapes["mlp.W_gate"] = (self.d_model, self.d_mlp)
        if self.act_fn == "solu_ln" and self.normalization_type == "LN":
            shapes |= _norm_shapes("mlp.ln", "LN", self.d_mlp)
        return shapes


def _norm_shapes(name: str, kind: str | None, width: int) -> Shapes:
    """LayerNorm has a gain and a bias, RMSNorm has a gain, and a folded norm has neither."""
    if kind == "LN":
        return {f"{name}.w": (width,), f"{name}.b": (width,)}
    if kind == "RMS":
        return {f"{name}.w": (width,)}
    return {}


def window_fields(windows: Windows) -> Fields:
    """The fields that give these windows. A config has one size for all its local layers.

    >>> window_fields([None, 4])
    {'use_local_attn': True, 'window_size': 4, 'attn_types': ['global', 'local']}
    """
    sizes = [window for window in windows if window]
    if not sizes:
        return {"use_local_attn": False, "window_size": None, "attn_types": None}
    kinds = ["global" if window is None else "local" for window in windows]
    return {"use_local_attn": True, "window_size": sizes[0], "attn_types": kinds}
