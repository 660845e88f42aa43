"""Starting points for a search, suggested by a Transformer's circuits."""

import torch
from jaxtyping import Int
from torch import Tensor

from interp.adversarial.starts import overloading
from interp.circuits.copying import own_logits
from interp.circuits.ov import full_ov_circuits
from interp.circuits.paths import parse_head
from interp.errors import InputError
from interp.models.transformer.family import TransformerFamily

CROWDING = 0.85
"""The share of the tokens that are replaced."""


@overloading.register(TransformerFamily)
def _crowded_with_served_tokens(
    family: TransformerFamily, head: str, probes: int, count: int, generator: torch.Generator
) -> Int[Tensor, "batch pos"]:
    """Random inputs, with most tokens replaced by those that `head` serves."""
    task = family.require_task()
    if not task.alphabet or list(task.outputs) != list(task.vocab):
        raise InputError("overload needs a task on free strings whose answers are its tokens.")
    circuits = full_ov_circuits(family.model, task.draw(probes, generator), task=task)
    place = circuits.folded.heads().index(node := parse_head(circuits.folded, head))
    server = own_logits(circuits).strongest.argmax(0)
    served = torch.tensor([token for token in task.alphabet if server[token] == place])
    if not len(served):
        raise InputError(f"Head {node} serves no token. head_roles lists those that do.")

    toks = task.draw(count, generator)
    is_crowded = torch.rand(toks.shape, generator=generator) < CROWDING
    is_crowded[:, : len(task.prefix)] = False
    picks = torch.randint(len(served), toks.shape, generator=generator)
    return served[picks].where(is_crowded, toks)
