"""The hooks of a Transformer, under TransformerLens's names."""

from interp.nodes import Kind
from interp.sites import HookName, Site


class Hook(HookName):
    """Those of a layer, in the order in which they run."""

    RESID_PRE = "hook_resid_pre"
    SCALE = "ln1.hook_scale"
    Q = "attn.hook_q"
    K = "attn.hook_k"
    V = "attn.hook_v"
    ROTATED_K = "attn.hook_rot_k"
    PATTERN = "attn.hook_pattern"
    Z = "attn.hook_z"
    ATTN_OUT = "hook_attn_out"
    NEURON_INPUTS = "mlp.hook_pre"
    NEURONS = "mlp.hook_post"
    MLP_OUT = "hook_mlp_out"
    RESID_POST = "hook_resid_post"


EMBED = Site(None, "hook_embed")
POSITIONS = Site(None, "hook_pos_embed")
FINAL_SCALE = Site(None, "ln_final.hook_scale")

SIDE_HOOKS = {Kind.QUERY: Hook.Q, Kind.KEY: Hook.K, Kind.VALUE: Hook.V}
"""Where each of a head's three inputs is made."""

_BY_HEAD = ("position", "head", "channel")
_STREAM = ("position", "channel")
PATCHABLE_AXES = {
    Hook.Q: _BY_HEAD,
    Hook.K: _BY_HEAD,
    Hook.V: _BY_HEAD,
    Hook.Z: _BY_HEAD,
    Hook.PATTERN: ("head", "position", "key"),
    Hook.NEURON_INPUTS: ("position", "neuron"),
    Hook.NEURONS: ("position", "neuron"),
    Hook.RESID_PRE: _STREAM,
    Hook.ATTN_OUT: _STREAM,
    Hook.MLP_OUT: _STREAM,
    Hook.RESID_POST: _STREAM,
}
BY_NEURON = (Hook.NEURON_INPUTS, Hook.NEURONS)
"""The fast pass does not show these."""
IN_THE_MLP = (*BY_NEURON, Hook.MLP_OUT)


def stream_sites(n_layers: int) -> list[Site]:
    """The residual stream after 0, 1, … `n_layers` layers."""
    return [Hook.RESID_PRE.at(0), *(Hook.RESID_POST.at(layer) for layer in range(n_layers))]
