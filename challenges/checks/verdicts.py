"""How a check speaks."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from interp import InterpError

UNFILLED = "There is no answer yet: replace the ... in the cell above, and run it."


class NotYet(Exception):
    """What is wrong with an answer. A notebook shows it without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"✗ {self}"]


def filled(answer: Any) -> Any:
    if answer is ... or answer is None:
        raise NotYet(UNFILLED)
    return answer


def check(judge: Callable[..., None]) -> Callable[..., None]:
    """The first argument of a check is the learner's answer."""

    @functools.wraps(judge)
    def run(answer: Any, *given: Any) -> None:
        try:
            with torch.no_grad():
                judge(filled(answer), *given)
        except InterpError as error:
            raise NotYet(error) from None
        print("✓ Right.")

    return run


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise NotYet(otherwise)


def same(answer: Any, truth: Tensor, slips: Mapping[str, Tensor] | None = None) -> None:
    """Compare tensors. `slips` are what common mistakes would give, by what to say about them."""
    require(
        isinstance(filled(answer), Tensor | float),
        f"Expected a tensor, got {type(answer).__name__}.",
    )
    answer, truth = torch.as_tensor(answer).double(), truth.double()

    def matches(other: Tensor) -> bool:
        close = answer.shape == other.shape and (answer - other.double()).abs().max()
        return close is not False and bool(close <= 1e-3 * other.double().abs().max())

    if matches(truth):
        return
    for advice, result in (slips or {}).items():
        require(not matches(result), advice)
    require(
        answer.shape == truth.shape,
        f"Expected shape {list(truth.shape)}, got {list(answer.shape)}.",
    )
    at = (
        tuple(map(int, torch.unravel_index((answer - truth).abs().argmax(), truth.shape)))
        if truth.ndim
        else ()
    )
    where = f" at index {list(at)}" * bool(at)
    raise NotYet(f"Expected {truth[at]:.4g}{where}, got {answer[at]:.4g}.")


def claim(statement: str, holds: Any) -> None:
    """Set a statement of the text against the model in hand."""
    print(f"✓ {statement}" if holds else f"✗ Not true of this model: {statement}")
