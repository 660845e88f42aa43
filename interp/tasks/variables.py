"""Variables: named facts about an input, with one value at each of its positions.

Tools that ask what a model represents take them by name. Whole numbers and booleans are categories,
and floats are quantities.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from interp.errors import InputError, unknown
from interp.tasks.inputs import Inputs, to_tokens

if TYPE_CHECKING:
    from interp.tasks.base import Task

Values = Shaped[Tensor, "batch pos"]


def variable[Method: Callable[..., Any]](method: Method) -> Method:
    """Make a method of a task one of its `variables`.

    >>> import interp
    >>> class Parity(interp.Task):
    ...     vocab, seq_len = "01", 8
    ...
    ...     def label(self, toks):
    ...         return self.ones_so_far(toks) % 2
    ...
    ...     @variable
    ...     def ones_so_far(self, toks):
    ...         return toks.cumsum(1)
    >>> Parity().variables["ones so far"]("1011")
    tensor([[1, 1, 2, 3]])

    Args:
        method: Takes token ids `[batch, pos]`, and gives a value for each token or for each input.
            The variable has its name, with spaces for underscores.

    Returns:
        The method, which can still be called as before.
    """
    vars(method)["is_variable"] = True
    return method


def positions_of(toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """The position of each token, from 0."""
    return torch.arange(toks.shape[1], device=toks.device).expand_as(toks)


OF_ANY_INPUT: dict[str, Callable[[Tensor], Any]] = {"token": torch.clone, "position": positions_of}


class Variables(Mapping[str, Callable[[Inputs], Values]]):
    """A task's variables by name. Each takes text or ids, and gives values `[batch, pos]`."""

    def __init__(self, task: "Task") -> None:
        self._task = task
        self._methods: dict[str, Callable[[Tensor], Any]] = dict(OF_ANY_INPUT)
        for owner in reversed(type(task).__mro__):
            for name, member in vars(owner).items():
                if getattr(member, "is_variable", False):
                    self._methods[name.replace("_", " ")] = getattr(task, name)

    def __getitem__(self, name: str) -> Callable[[Inputs], Values]:
        if name not in self:
            raise unknown(f"variable of {self._task.name}", name, self)
        return partial(self._values, name)

    def _values(self, name: str, inputs: Inputs) -> Values:
        toks = to_tokens(inputs, self._task.encode)
        return for_each_token(f"The variable {name!r}", self._methods[name](toks), toks)

    def __contains__(self, name: object) -> bool:
        return name in self._methods

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default

    def __iter__(self) -> Iterator[str]:
        return iter(self._methods)

    def __len__(self) -> int:
        return len(self._methods)

    def __repr__(self) -> str:
        return f"Variables of {self._task.name}: {', '.join(self)}"


def for_each_token(what: str, given: Any, toks: Tensor) -> Values:
    """What a variable's function gave, with a value for a whole input repeated along it."""
    try:
        values = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{what} must give numbers or booleans, but gave {given!r:.60}."
        ) from error
    if values.shape not in (toks.shape, toks.shape[:1]):
        raise InputError(
            f"{what} must give one value for each token, {list(toks.shape)}, or for each input, "
            f"[{len(toks)}]; it gave {list(values.shape)}."
        )
    return values if values.ndim == 2 else values[:, None].expand_as(toks)
