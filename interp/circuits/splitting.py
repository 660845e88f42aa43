"""Splitting the logits of a batch over a fixed list of paths, a part of the inputs at a time."""

from collections.abc import Iterable, Iterator, Sequence

from jaxtyping import Float
from torch import Tensor

from interp.circuits.paths import Path, Through, label_of
from interp.circuits.steps import Terms
from interp.circuits.terms import BIAS, Gathered, gather
from interp.circuits.trace import Trace
from interp.limits import chunk_rows
from interp.models.exactness import require_sum
from interp.models.requests import Part, Request
from interp.models.transformer.folded import Folded
from interp.models.transformer.trust import Runner


def term_labels(paths: Sequence[Path], with_remainder: bool) -> list[str]:
    """Those of the terms that `Trace.split` gives."""
    labels = [label_of(path) for path in paths]
    if with_remainder:
        labels.append("remainder")
    return [*labels, BIAS]


def most_columns(folded: Folded, request: Request, through: Through) -> int:
    """How many are carried along a path: the logits, or before an MLP, its neurons' inputs."""
    mlps = [folded.layers[node.layer].mlp for node in through]
    n_logits = folded.unembed.columns(request.columns).n_outputs
    return max([n_logits, *(len(mlp.W_out) for mlp in mlps if mlp is not None)])


class Mean:
    """Each term's mean at each position, over the reference inputs that reach that far."""

    def __init__(self, reference: Request, terms_by_part: Iterable[Terms]) -> None:
        self.is_by_position = reference.positions is None
        counts = reference.asked().sum(0)
        if not self.is_by_position:  # Each input was taken at one position of its own.
            counts = counts.sum(0, keepdim=True)
        sums = None
        for terms in terms_by_part:
            if sums is None:
                sums = terms.new_zeros(len(terms), 1, len(counts), terms.shape[-1])
            sums[:, :, : terms.shape[2]] += terms.sum(1, keepdim=True)
        assert sums is not None
        self.values = sums / counts[:, None].to(sums)

    def for_part(self, part: Part) -> Float[Tensor, "term 1 pos column"]:
        if not self.is_by_position:
            return self.values
        return self.values[:, :, : part.length][:, :, part.readout.positions]


class Splitter:
    """Its terms are the `paths`, any remainder, and the biases."""

    def __init__(
        self, run: Runner, paths: Sequence[Path], with_remainder: bool, through: Through
    ) -> None:
        self.through = through
        self.run = run
        self.family = run.family
        self.folded = run.folded
        self.paths = paths
        self.with_remainder = with_remainder
        self.labels = term_labels(paths, with_remainder)

    def attribute(self, request: Request, reference: Request | None) -> tuple[Terms, Tensor]:
        """The terms that were asked for, and the model's own value for their sum."""
        mean = None
        if reference is not None:
            mean = Mean(reference, (terms for _, terms, _ in self._by_part(reference)))

        def picked(part: Part, terms: Tensor, logits: Tensor) -> Gathered:
            if mean is not None:
                typical = mean.for_part(part)
                terms = terms - typical
                logits = logits - typical.sum(0)
            return part, part.readout.pick(terms), part.readout.pick(logits)

        parts = (picked(*each) for each in self._by_part(request))
        return gather(self.folded, request, len(self.labels), parts)

    def _by_part(self, request: Request) -> Iterator[tuple[Part, Terms, Tensor]]:
        """For each part, its terms and the logits that they are checked to add up to."""
        unembed = self.folded.unembed.columns(request.columns)
        n_layers = len(self.folded.layers)
        columns = most_columns(self.folded, request, self.through)

        def most_rows(toks: Tensor) -> int:
            """A trace holds more than a plain run does, so it gets half the rows."""
            one_input = len(self.labels) * toks.shape[1] * columns
            return max(1, min(self.family.rows_per_chunk(toks) // 2, 2 * chunk_rows(one_input)))

        for part in request.parts(most_rows):
            trace = Trace(self.run, part.toks, through=self.through)
            terms = trace.split(
                n_layers, unembed, self.paths, self.with_remainder, part.readout.positions
            )
            logits = part.readout.narrow(trace.logits)
            require_sum(self.family, "Attribution by path", terms, logits)
            yield part, terms, logits
