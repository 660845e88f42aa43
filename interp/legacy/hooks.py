"""The user's hooks, which are part of their model, and ours, which come off again.

A hook of the user's is any code of theirs that runs in a pass: a TransformerLens hook, a PyTorch
hook before or after a module, or a replaced `forward`. The libraries' own hooks are not.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from interp.errors import unknown
from interp.models.transformer.versions import Model, is_bridge

Edit = Callable[[Tensor], Tensor | None]
"""Reads an activation, and may return another to take its place."""

_REGISTERS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_registers_of = itemgetter(*_REGISTERS)
_LIBRARY_HOOKS = (
    "transformer_lens.model_bridge.",
    "transformers.",
    "accelerate.",
    "interp.models.transformer.masks",
)
_LIBRARY_MODULES = ("torch.nn.", "transformer_lens.", "transformers.", "interp.")

_hook_levels = itertools.count(1_000_000)


def _roots(model: Model) -> list[nn.Module]:
    """A bridge does not list all the modules of the model that it wraps."""
    return [model, model.original_model] if is_bridge(model) else [model]


def all_modules(model: Model) -> set[nn.Module]:
    found, waiting = set(), _roots(model)
    while waiting:  # Several times faster than `modules()`, which also builds every name.
        if (module := waiting.pop()) is not None and module not in found:
            found.add(module)
            waiting.extend(vars(module)["_modules"].values())
    return found


def _is_users(hook: Any) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    return not (getattr(hook, "__module__", None) or "").startswith(_LIBRARY_HOOKS)


def _users_functions(module: nn.Module, register: str) -> dict[int, Any]:
    """The user's hooks in one of a module's registers, by their keys there."""
    # TransformerLens wraps each function that it attaches, and keeps the function in a handle.
    wrapped = {handle.hook.id: handle.user_hook for handle in vars(module).get("fwd_hooks", ())}
    functions = {key: wrapped.get(key) or hook for key, hook in vars(module)[register].items()}
    return {key: function for key, function in functions.items() if _is_users(function)}


def users_hooks(model: Model) -> list[Any]:
    """The functions themselves, in no fixed order."""
    found: list[Any] = []
    for module in filter(has_users_hook, all_modules(model)):
        for register in _REGISTERS:
            found += _users_functions(module, register).values()
        found += [vars(module)["forward"]] if "forward" in vars(module) else []
    return found


def has_users_hook(module: nn.Module) -> bool:
    state = vars(module)
    if "forward" in state and _is_users(state["forward"]):
        return True
    if not any(_registers_of(state)):
        return False
    return any(_users_functions(module, register) for register in _REGISTERS)


def hooked_sites(model: Model) -> list[str]:
    """Where the user has hooks on the model."""
    hooked, sites = set(filter(has_users_hook, all_modules(model))), []
    for root in _roots(model) if hooked else ():
        for name, module in root.named_modules():
            if module in hooked:
                hooked.remove(module)
                own_name = module.name if isinstance(module, HookPoint) else None
                sites.append(own_name or name or "the whole model")
    if any(getattr(nn.modules.module, f"_global{register}") for register in _REGISTERS):
        sites.append("every module")
    return sites


def has_own_modules(model: Model) -> bool:
    """Whether some module is of a class that the user wrote."""
    classes = {type(module) for module in all_modules(model)}
    return not all(each.__module__.startswith(_LIBRARY_MODULES) for each in classes)


@contextmanager
def without_hooks(model: Model) -> Iterator[None]:
    """Set the user's hooks aside for the length of a block."""
    set_aside = [
        (module, register, vars(module)[register], users)
        for module in all_modules(model)
        for register in _REGISTERS
        if vars(module)[register] and (users := _users_functions(module, register))
    ]
    try:
        for module, register, hooks, users in set_aside:
            kept = OrderedDict((key, hook) for key, hook in hooks.items() if key not in users)
            setattr(module, register, kept)
        yield
    finally:
        for module, register, hooks, _ in set_aside:
            setattr(module, register, hooks)


@contextmanager
def editing(model: Model, edits: Mapping[str, Edit], first: bool = False) -> Iterator[None]:
    """Attach hooks after the user's own, or else `first`, and take only these off again."""
    level, points = next(_hook_levels), model.hook_dict if edits else {}
    if missing := [name for name in edits if name not in points]:
        raise unknown("hook", missing[0], points)
    try:
        for name, edit in edits.items():
            points[name].add_hook(lambda x, hook, edit=edit: edit(x), level=level, prepend=first)
        yield
    finally:
        for name in edits:
            points[name].remove_hooks("fwd", level=level)


def recorders(
    names: Collection[str], cache: dict[str, Tensor], copy: bool = False
) -> dict[str, Edit]:
    """Hooks that put each named activation into `cache`.

    Ask for a `copy` where a later hook of the user's could overwrite the activation in place.
    """

    def record(name: str, activation: Tensor) -> None:
        cache[name] = activation.clone() if copy else activation

    return {name: partial(record, name) for name in names}


def overwrite(where: Bool[Tensor, "..."], new: Tensor | float = 0.0) -> Edit:
    """An edit that puts `new` in the places marked."""
    return lambda old: torch.where(where, new, old)
