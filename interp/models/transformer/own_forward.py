"""What a user's own forward function answers, and whether a converted model answers the same."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.errors import InputError
from interp.limits import require_memory
from interp.models.copies import LEAST_TOLERANCE, MOST_MAGNIFIED, ROUNDINGS
from interp.models.family import Family
from interp.models.precision import largest, tolerance

Forward = Callable[..., Any]
"""From token ids `[batch, pos]` to logits, or to a tuple that starts with them."""

MOST_ROWS = 32
"""How many inputs of each kind are compared, unless they are too large for one chunk."""
LIVE_COPIES = 4
"""About how many tensors as large as its largest a forward pass holds at once."""


class Example(NamedTuple):
    """Inputs of one length, and the user's logits for every position or for the last."""

    toks: Int[Tensor, "batch pos"]
    logits: Float[Tensor, "batch answering out"]


@contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """No dropout and no gradients for the length of a block, and no trace of it afterwards."""
    training = [part for module in modules for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for part in training:
            part.training = True


# Asking the user's function


def collect_examples(forward: Forward, family: Family, device: torch.device) -> list[Example]:
    """The user's answers on the longest inputs, and on any shorter ones that their model reads."""
    longest, *others = _inputs(family)
    first = _ask(forward, longest, family, device)
    again = _ask(forward, longest, family, device)
    if largest(first.logits - again.logits) > _allowed(family, first):
        raise InputError(
            "Your forward function gave two answers for one input. Turn its dropout off, with "
            "module.eval()."
        )
    examples = [first]
    for toks in others:
        with suppress(_NotRead):  # Many small models read inputs of one length only.
            examples.append(_ask(forward, toks, family, device))
    return examples


def _inputs(family: Family) -> list[Int[Tensor, "_batch _pos"]]:
    """Random inputs of several lengths, longest first, and then some of the task's."""
    n_ctx = family.sizes.positions
    needed = LIVE_COPIES * family.largest_activation(n_ctx) * family.dtype.itemsize
    require_memory(f"Checking an input of {n_ctx:,} tokens", needed, "Pass a smaller n_ctx.")

    # One token is left out: added to a whole table of positions, it is broadcast with no error.
    shorter = {length for length in (n_ctx - 1, n_ctx // 2, 2) if 1 < length < n_ctx}
    lengths = [n_ctx, *sorted(shorter, reverse=True)]
    inputs = [family.probe_tokens(length, MOST_ROWS) for length in lengths]
    if family.task is not None:
        inputs.append(family.task.sample(MOST_ROWS, seed=0).toks)
    return [toks[: family.rows_per_chunk(toks)] for toks in inputs]


class _NotRead(InputError):
    """The user's function gave no logits for an input."""


def _ask(
    forward: Forward, toks: Int[Tensor, "batch pos"], family: Family, device: torch.device
) -> Example:
    try:
        output = forward(toks.to(device, copy=True))
    except Exception as error:  # The user's code can raise anything.
        raise _NotRead(
            f"Your forward function failed on token ids of shape {list(toks.shape)}, with "
            f"{type(error).__name__}: {error}. If it needs other arguments, pass forward=, a "
            "function of the ids alone. If it reads fewer tokens, pass n_ctx."
        ) from error
    logits = _logits_in(output)

    rows, length = toks.shape
    outputs = family.sizes.outputs
    if logits.shape == (rows, outputs):
        logits = rearrange(logits, "batch out -> batch 1 out")
    if logits.shape not in ((rows, length, outputs), (rows, 1, outputs)):
        raise _NotRead(
            f"Expected your forward function to give logits of shape {[rows, length, outputs]}, "
            f"or {[rows, outputs]} for the last position, got {list(logits.shape)}. Check the "
            "layout of unembed.W_U, or pass forward=, a function that gives these."
        )
    if not logits.isfinite().all():
        raise InputError(f"Your forward function gave NaN or infinite logits on {length} tokens.")
    return Example(toks, logits.to("cpu", copy=True).double())


def _logits_in(output: Any) -> Tensor:
    if isinstance(output, tuple | list) and output:
        output = output[0]
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise _NotRead(
            "Expected your forward function to give logits, or a tuple that starts with them, got "
            f"{type(logits).__name__}. Pass forward=, a function that picks them out."
        )
    return logits


# Comparing


def gaps(family: Family, example: Example) -> Float[Tensor, "batch answering out"]:
    """How far each of our logits is from the user's, who may have given log-probabilities."""
    ours = _our_logits(family, example)
    if _are_log_probabilities(example.logits, tolerance(family.dtype)):
        ours = ours.log_softmax(-1)
    return (ours - example.logits).abs()


def agrees(family: Family, examples: Sequence[Example]) -> bool:
    """Whether the logits are the same, up to rounding.

    Very large attention scores magnify rounding. So a gap a little past the usual tolerance is
    held against the model's real rounding, which a run in float64 shows.
    """
    gap = max(largest(gaps(family, example)) for example in examples)
    allowed = max(_allowed(family, example) for example in examples)
    if gap <= allowed:
        return True
    if family.dtype == torch.float64 or gap > MOST_MAGNIFIED * allowed:
        return False
    precise = family.in_float64()
    errors = [_our_logits(family, example) - _our_logits(precise, example) for example in examples]
    return gap <= ROUNDINGS * max(map(largest, errors))


def _our_logits(family: Family, example: Example) -> Float[Tensor, "batch answering out"]:
    answering = example.logits.shape[1]
    return family.run(example.toks).logits[:, -answering:].double()


def _are_log_probabilities(values: Float[Tensor, "batch answering out"], within: float) -> bool:
    has_choice = values.shape[-1] > 1
    return has_choice and largest(values.logsumexp(-1)) <= within


def _allowed(family: Family, example: Example) -> float:
    return max(tolerance(family.dtype), LEAST_TOLERANCE) * largest(example.logits)
