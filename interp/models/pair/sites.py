"""The hooks of a pair model. Each activation is `[batch, u, v, channel]`."""

from interp.sites import HookName, Site

AXES = ("u", "v", "channel")


class PairHook(HookName):
    """Those of a layer."""

    JOIN = "hook_join"
    GATE = "hook_gate"
    UPDATE = "hook_update"
    MLP_HIDDEN = "hook_mlp_hidden"
    MLP_OUT = "hook_mlp_out"
    STATE = "hook_state"
    # In a summed or an OR join
    LEFT = "hook_left"
    RIGHT = "hook_right"
    SUM = "hook_sum"
    # In a propagator
    RAW_GATES = "hook_raw_gates"
    GATES = "hook_gates"
    SOURCE = "hook_source"
    WALKS = "hook_walks"


START = Site(None, "hook_start")


def state_sites(depth: int) -> list[Site]:
    """The state after 0, 1, … `depth` layers."""
    return [START, *(PairHook.STATE.at(layer) for layer in range(depth))]
