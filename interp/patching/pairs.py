"""Reading clean and corrupt inputs, which must be able to stand in for each other."""

from interp.errors import InputError
from interp.models.family import Family
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs, NamedInput


def read_pair(family: Family, clean: Inputs, corrupt: Inputs) -> tuple[Batch, Batch]:
    """Two batches that match place by place."""
    if isinstance(clean, NamedInput) and isinstance(corrupt, NamedInput):
        length = max(family.read(clean).length, family.read(corrupt).length)
        clean, corrupt = clean.paired_with(corrupt, length)
    first = family.read(clean)
    second = family.read(corrupt)

    rule = "Clean and corrupt inputs must match in number and length"
    if len(first) != len(second):
        raise InputError(f"{rule}, but there are {len(first):,} and {len(second):,}.")
    for row in (first.lengths != second.lengths).nonzero()[:, 0].tolist():
        ours = first.toks[row, : first.lengths[row]]
        theirs = second.toks[row, : second.lengths[row]]
        raise InputError(
            f"{rule}, but pair {row} has {len(ours)} and {len(theirs)} tokens: "
            f"{family.show(ours)!r:.100} and {family.show(theirs)!r:.100}."
        )
    family.require_aligned(first, second)
    return first, second
