"""Running a chunk of inputs with one cell of an activation replaced in each copy."""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.models.hooks import Activations
from interp.models.readout import Logits
from interp.models.reruns import Rerun, at_positions
from interp.patching.cells import Cells
from interp.patching.metrics import Measure, Metric
from interp.patching.subspaces import Subspace
from interp.patching.sweeps import Experiment, gradients
from interp.sites import Site


class CellRun:
    """Inputs of one length, with the `new` activations that are to take the place of theirs."""

    def __init__(self, run: Rerun, new: Activations, cells: Cells, along: Subspace | None) -> None:
        self.projection = None if along is None else along.factors(next(iter(new.values())))
        self.run = run
        self.new = new
        self.cells = cells
        self.length = run.toks.shape[1]
        self.sizes = next(iter(new.values())).shape[2:]
        """Those of a site's axes, after the copy and the batch."""

    def starts(self, cells: Int[Tensor, " cell"]) -> Int[Tensor, " cell"]:
        """For each cell, the first position that has to be run again."""
        if not self.run.is_fast:
            return torch.zeros_like(cells)
        return self.cells.positions_of(cells, self.length).amin(1)

    def logits(self, cells: Int[Tensor, " cell"]) -> Logits:
        """One copy of the inputs for each of these cells, which are all at the same sites."""
        patches = {}
        for site in self.cells.sites_of(int(cells[0])):
            mask = self.cells.mask(cells, site, self.sizes).to(self.run.toks.device)
            if self.run.is_fast:
                patches[site] = partial(self._blend, mask.expand(-1, -1, *self.sizes), site)
            else:
                patches[site] = partial(self._overwrite, mask, site)
        if not self.run.is_fast:
            return self.run(patches, len(cells))
        first, last = self.cells.positions_of(cells, self.length).aminmax()
        return self.run(patches, len(cells), range(int(first), int(last) + 1))

    def covered(self) -> Tensor:
        """1 wherever some cell patches, and else 0: `[site, ...]`."""
        by_site = [self.cells.covered(site, self.sizes) for site in self.cells.sites]
        return torch.stack(by_site).to(next(iter(self.new.values())))

    def blended(self, share: float) -> tuple[Logits, Tensor]:
        """The logits with every cell patched by `share`, and those weights, `[site, ...]`."""
        weights = (share * self.covered()).requires_grad_()
        patches = {
            site: partial(self._blend, weight[None, None], site)
            for site, weight in zip(self.cells.sites, weights, strict=True)
        }
        return self.run(patches), weights

    def _overwrite(
        self, mask: Bool[Tensor, "..."], site: Site, old: Tensor, positions: range
    ) -> Tensor:
        return torch.where(mask, self._within_the_subspace(old, self.new[site]), old)

    def _blend(self, weight: Tensor, site: Site, old: Tensor, positions: range) -> Tensor:
        """Move `old` towards the new. On finite numbers, this is far faster than `_overwrite`."""
        new = self.new[site]
        if old.shape[2:] != new.shape[2:]:  # The fast pass holds only some positions.
            new = at_positions(new, positions)
            weight = at_positions(weight, positions)
        new = self._within_the_subspace(old, new)
        return torch.lerp(old, new, weight.to(new.dtype).contiguous())

    def _within_the_subspace(self, old: Tensor, new: Tensor) -> Tensor:
        if self.projection is None:
            return new
        read, write = self.projection
        return old + (new - old) @ read @ write


class CellExperiment(Experiment):
    """Inputs that are measured together: one run for each length among them."""

    def __init__(self, runs: Sequence[CellRun], metric: Metric, measure: Measure) -> None:
        self.runs = runs
        self.metric = metric
        self.measure = measure
        self.cells = runs[0].cells

    def exact(self, cells: Int[Tensor, " cell"]) -> tuple[Tensor, Float[Tensor, "cell ..."]]:
        (unpatched,) = self.measure([each.run.logits for each in self.runs])
        changes = unpatched.new_empty(len(cells), *unpatched.shape)
        for some in self._stacks(cells):
            changes[some] = self.measure([run.logits(cells[some]) for run in self.runs]) - unpatched
        return unpatched, changes

    def _stacks(self, cells: Int[Tensor, " cell"]) -> list[Tensor]:
        """Places in `cells` to run together, because they begin at one layer and position.

        They then share all that comes before. If that leaves room for many more copies, as it does
        on a few inputs, neighbouring positions are put together too.
        """
        if not len(cells):
            return []
        most_copies = min(each.run.most_copies for each in self.runs)
        starts = self.runs[0].starts(cells)
        layers = self.cells.layer_of(cells).tolist()
        cells_each = len(cells) // len({*zip(layers, starts.tolist(), strict=True)})
        together = max(1, most_copies // (2 * cells_each))
        groups: dict[tuple[int, int], list[int]] = {}
        for place, beginning in enumerate(zip(layers, (starts // together).tolist(), strict=True)):
            groups.setdefault(beginning, []).append(place)
        return [stack for x in groups.values() for stack in torch.tensor(x).split(most_copies)]

    def slopes(self, share: float) -> Tensor:
        with torch.enable_grad():
            logits, weights = zip(*(run.blended(share) for run in self.runs), strict=True)
            slopes = gradients(self.metric, self.measure(logits), weights)
        by_run = zip(slopes, self.runs, strict=True)
        return torch.stack([self.cells.totals(x * run.covered()) for x, run in by_run]).sum(0)
