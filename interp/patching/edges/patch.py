"""Patching single edges of a Transformer, and whole paths."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from interp.errors import InputError, LabelError, suggests_keywords
from interp.models.family import Model, TaskChoice
from interp.models.requests import Part, Positions
from interp.models.transformer.family import TransformerFamily
from interp.models.vocabulary import Tokens
from interp.patching.edges.chunks import EdgeExperiment, EdgeSetup
from interp.patching.edges.runs import WiredModel
from interp.patching.edges.wiring import Wiring
from interp.patching.effects import Effects
from interp.patching.metrics import MetricChoice, make_metric
from interp.patching.pairs import read_pair
from interp.patching.sweeps import CHECKED_CELLS, Chunks, sweep
from interp.results import Figure
from interp.tasks.inputs import Inputs


@dataclass(frozen=True, repr=False, eq=False)
class EdgeEffects(Effects):
    """The effect of patching each edge. An edge that cannot exist is an error, and never a zero.

    >>> import interp
    >>> effects = patch_edges(interp.load_model("first-unique"), "?abac", "?abbc")
    >>> bool(effects["0.2->1.2.k"] == effects["0.2 → 1.2.k"])
    True

    Attributes:
        wiring: The model's writers, readers and edges.
    """

    wiring: Wiring

    def __getitem__(self, label: Hashable) -> Tensor:
        if len(self.wiring.find(str(label))) > 1:
            raise LabelError(f"Add .q, .k or .v to {label!r}, or use patch_path for all three.")
        return super().__getitem__(label)

    def plot(self) -> Figure:
        """A heatmap of writers against readers; or bars, where there are few edges or very many."""
        return self._figure()


@suggests_keywords
def patch_edges(
    model: Model,
    clean: Inputs,
    corrupt: Inputs,
    edges: str | Sequence[str] | None = None,
    *,
    denoise: bool = False,
    estimate: bool = False,
    check: int = CHECKED_CELLS,
    metric: MetricChoice = None,
    target: Tokens | None = None,
    versus: Tokens | None = None,
    position: Positions | None = None,
    task: TaskChoice = None,
) -> EdgeEffects:
    """Find which components talk to which, by patching one connection at a time.

    An edge runs from the embedding, a head or an MLP to a later query, key, value, MLP or the
    logits. Patching it shows that reader alone what the writer gave on the corrupt input.

    >>> import interp
    >>> effects = patch_edges(interp.load_model("first-unique"), "?abac", "?abbc")
    >>> len(effects.values), effects.axes["edge"][9:11]
    (52, ['embed->1.0.q', '0.0->1.0.q'])

    Args:
        model: A Transformer.
        clean: Inputs of any lengths. The metric is always against their answers.
        corrupt: As many inputs, each as long as its clean one.
        edges: Those to patch, such as "0.1->1.2.k". A head with no side stands for its query, key
            and value. Default: all.
        denoise: Run `corrupt` with edges taken from `clean` instead.
        estimate: Edge attribution patching: estimate every edge from one gradient.
        check: How many edges of an estimate are also patched exactly.
        metric: What to measure, as in `patch`.
        target: Measure this logit instead.
        versus: A logit to subtract from the target's.
        position: Where to measure: one position, or one for each input.
        task: Reads text and gives the answers. Default: the model's own.

    Returns:
        The change in the metric for each edge, and the unpatched `baseline`.
    """
    family = TransformerFamily.of(model, task)
    setup = _set_up(family, clean, corrupt, denoise, metric, target, versus, position)
    wiring = setup.wired.wiring
    labels = _edges_named(wiring, edges)
    sources = list(wiring.edges) if estimate else labels  # A gradient goes through every edge.

    def prepare(parts: list[Part]) -> EdgeExperiment:
        return EdgeExperiment(setup.chunk(parts, sources), labels)

    cells = {"edge": labels}
    effects = sweep(family, setup.metric, prepare, cells, "patching each edge", estimate, check)
    return EdgeEffects(**vars(effects), wiring=wiring)


@suggests_keywords
def patch_path(
    model: Model,
    clean: Inputs,
    corrupt: Inputs,
    paths: str | Sequence[str],
    *,
    denoise: bool = False,
    metric: MetricChoice = None,
    target: Tokens | None = None,
    versus: Tokens | None = None,
    position: Positions | None = None,
    task: TaskChoice = None,
) -> Effects:
    """Test a chain of components, by letting the corrupt input through along that path alone.

    Each hop passes on only the change that the hop before it made. After the last hop, the change
    spreads freely.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> patch_path(model, "?abac", "?abbc", ["0.1->1.2", "embed->0.1.k->1.2.v"]).values.shape
    torch.Size([2])

    Args:
        model: A Transformer.
        clean: Inputs of any lengths. The metric is always against their answers.
        corrupt: As many inputs, each as long as its clean one.
        paths: One path or several, such as "0.1->1.2.k->logits".
        denoise: Run `corrupt` and let `clean` through instead.
        metric: What to measure, as in `patch`.
        target: Measure this logit instead.
        versus: A logit to subtract from the target's.
        position: Where to measure: one position, or one for each input.
        task: Reads text and gives the answers. Default: the model's own.

    Returns:
        The change in the metric for each path, and the unpatched `baseline`.
    """
    family = TransformerFamily.of(model, task)
    setup = _set_up(family, clean, corrupt, denoise, metric, target, versus, position)
    paths = [paths] if isinstance(paths, str) else list(paths)
    if not paths:
        raise InputError("paths is empty. Name at least one, such as 'embed->0.0->logits'.")
    routes = [setup.wired.wiring.hops(path) for path in paths]
    first_hops = [edge for route in routes for edge in route[0]]

    shares = []
    with family.inspecting():
        for chunk in Chunks(family, setup.metric, lambda parts: setup.chunk(parts, first_hops)):
            shares.append(torch.stack([chunk.unpatched(), *map(chunk.along, routes)]))
    total = torch.stack(shares).sum(0)
    return Effects(
        title=f"Change in {setup.metric.name} from patching each path",
        values=total[1:] - total[0],
        axes={"path": paths},
        baseline=float(total[0]),
        averaged=setup.metric.averaged.description,
        checked=None,
    )


def _set_up(
    family: TransformerFamily,
    clean: Inputs,
    corrupt: Inputs,
    denoise: bool,
    metric: MetricChoice,
    target: Tokens | None,
    versus: Tokens | None,
    position: Positions | None,
) -> EdgeSetup:
    clean_batch, corrupt_batch = read_pair(family, clean, corrupt)
    wired = WiredModel(family, clean_batch.length)
    measured = make_metric(family, clean_batch, metric, target, versus, position, given=clean)
    if denoise:
        return EdgeSetup(wired, measured, base=corrupt_batch, donor=clean_batch)
    return EdgeSetup(wired, measured, base=clean_batch, donor=corrupt_batch)


def _edges_named(wiring: Wiring, edges: str | Sequence[str] | None) -> list[str]:
    if edges is None:
        return list(wiring.edges)
    names = [edges] if isinstance(edges, str) else edges
    if not len(names):
        raise InputError("edges is empty. Leave it out to patch every edge.")
    return [edge for name in names for edge in wiring.find(name)]
