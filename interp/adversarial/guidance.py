"""Starting points for a search, suggested by the model's circuits."""

import torch
from jaxtyping import Int
from torch import Tensor

from interp.circuits.copying import own_logits
from interp.circuits.folded import fold
from interp.circuits.paths import heads_of, parse_head
from interp.errors import InputError
from interp.models.transformer.versions import Model
from interp.tasks.base import Task

CROWDING = 0.85


def overloading(
    model: Model, task: Task, head: str, probes: int, count: int, generator: torch.Generator
) -> Int[Tensor, "batch pos"]:
    """Random inputs with most tokens replaced by those that `head` serves.

    The model runs on `probes` inputs, for the scales of its OV circuits.
    """
    folded = fold(model)
    node, heads = parse_head(folded, head), heads_of(folded)
    if not task.alphabet or list(task.outputs) != list(task.vocab):
        raise InputError("overload needs a task on free strings whose answers are its tokens.")
    server = own_logits(model, heads, task.draw(probes, generator))[1].argmax(0)
    served = torch.tensor([token for token in task.alphabet if heads[server[token]] == node])
    if not len(served):
        raise InputError(f"Head {node} serves no token. head_roles lists those that do.")
    toks = task.draw(count, generator)
    crowded = torch.rand(toks.shape, generator=generator) < CROWDING
    crowded[:, : len(task.prefix)] = False
    return served[torch.randint(len(served), toks.shape, generator=generator)].where(crowded, toks)
