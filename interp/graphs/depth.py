"""A pair model layer by layer: its read-out after each, and a logit split over them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import UnsupportedError
from interp.graphs.routes import pose
from interp.legacy.exactness import require_sum
from interp.legacy.hooks import editing
from interp.legacy.records import require_model
from interp.legacy.running import inspecting, run_cached
from interp.limits import require_memory
from interp.models.pair.layers import EPS, PairLayer
from interp.models.pair.model import PairModel
from interp.models.transformer.versions import Model
from interp.results import Labelled, find_label
from interp.tasks.search.layout import size_of
from interp.tasks.search.question import Question


class PairRun:
    """One question through a pair model, with vertices found by the question's own names."""

    def __init__(self, model: Model, question: Any) -> None:
        require_model(model)
        if not isinstance(model, PairModel):
            raise UnsupportedError(
                "This tool is for pair models. For a Transformer, see dla_by_path."
            )
        self.model = model
        self.question, self.toks, self.names, self.ids = pose(model, question)
        self.depth = model.depth(size_of(self.toks.shape[1]))
        self.current = self.slot(self.question.current)

    def slot(self, vertex: Hashable) -> int:
        return find_label("vertex", vertex, self.names)

    def record(self, names: Sequence[str], **options: Any) -> dict[str, Tensor]:
        """Run the model, set `logits` by slot, and return activations without a batch axis."""
        need = 2 * len(names) * len(self.names) ** 2 * self.model.w.nbytes
        require_memory(
            f"{len(names)} pair states", need, "Ask about a smaller graph.", self.toks.device
        )
        logits, cache = run_cached(self.model, self.toks, names, **options)
        self.logits = logits[0, self.ids]
        return {name: x[0] for name, x in cache.items()}

    def contest(self, target: Hashable, versus: Hashable) -> tuple[int, int]:
        """Slots of the two vertices, by default the best right answer and the best wrong one."""
        ranked = [self.names[slot] for slot in self.logits.argsort(descending=True).tolist()]
        if target is None:
            target = next(v for v in ranked if v in self.question.answers)
        if versus is None:
            versus = next(v for v in ranked if v not in (*self.question.answers, target))
        return self.slot(target), self.slot(versus)


def state_hooks(depth: int) -> list[str]:
    return ["hook_start", *(f"blocks.{layer}.hook_state" for layer in range(depth))]


def through_norm(
    layer: PairLayer, z: Float[Tensor, " d"], direction: Float[Tensor, " d"]
) -> Float[Tensor, " d"]:
    """The direction d for which d · z = direction · norm(z), with the scale of this z."""
    if not layer.normalises:
        return direction
    return (direction - direction.mean()) / (z.var(correction=0) + EPS).sqrt()


@dataclass(frozen=True, repr=False, eq=False)
class DepthReadout(Labelled):
    """`values[layers run, u, v]`: v's logit if the model stopped there and stood at u."""

    question: Question

    @property
    def logits(self) -> Labelled:
        """The current vertex's row after each number of layers. The last is the model's output."""
        axes = {"layers": self.axes["layers"], "vertex": self.axes["v"]}
        return Labelled("Read-out by depth", self.at(u=self.question.current), axes)

    def preview(self) -> pd.DataFrame:
        best = [self.axes["v"][slot] for slot in self.logits.values.argmax(1).tolist()]
        right = [vertex in self.question.answers for vertex in best]
        return pd.DataFrame({"layers": self.axes["layers"], "answer": best, "right": right})


def depth_readout(model: Model, question: Any) -> DepthReadout:
    """The model's own read-out on every pair, at the start and after every layer.

    >>> import interp
    >>> readout = depth_readout(interp.HandSetDepthLaw(2), "E 1 2 E 2 3 E 3 4 E 1 5 Q 1 4 P 1")
    >>> readout.at(u=1, v=2).tolist()
    [-0.5, -0.5, 1.5]
    """
    run, values = PairRun(model, question), list[Tensor]()
    reads = dict.fromkeys(state_hooks(run.depth), lambda z: values.append(model.read_out(z[0])))
    with inspecting(model), editing(model, reads):
        run.record(())
    axes: dict[str, Any] = {"layers": range(run.depth + 1), "u": run.names, "v": run.names}
    return DepthReadout("Read-out", torch.stack(values), axes, run.question)


def logit_by_layer(
    model: Model, question: Any, target: Hashable = None, versus: Hashable = None
) -> Labelled:
    """Split a vertex's logit, less that of `versus` if given, over the start, joins and MLPs.

    The final norm's scale is held fixed. `target` defaults to the best right answer.
    """
    run = PairRun(model, question)
    hooks = {"start": "hook_start"}
    for layer in range(run.depth):
        hooks[f"join{layer}"] = f"blocks.{layer}.hook_update"
        hooks[f"mlp{layer}"] = f"blocks.{layer}.hook_mlp_out"
    rows: list[Tensor] = []
    reads = [*hooks.values(), state_hooks(run.depth)[-1]]
    with inspecting(model):
        with editing(model, dict.fromkeys(reads, lambda z: rows.append(z[0, run.current].clone()))):
            run.record(())
        *parts, final = rows
        splits = []
        for slot in run.contest(target, versus)[: 1 + (versus is not None)]:
            direction = through_norm(model.blocks[-1], final[slot], model.w)
            terms = torch.stack(parts)[:, slot] @ direction
            splits.append(torch.cat([terms, terms.new_tensor([model.constant])]))
            require_sum(model, "The split by layer", splits[-1], run.logits[slot])
    values = splits[0] if versus is None else splits[0] - splits[1]
    title = "Logit" + " difference" * (versus is not None) + " by layer"
    return Labelled(title, values, {"term": [*hooks, "constant"]})
