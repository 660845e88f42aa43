"""The user's hooks, which are part of their model, and ours, which come off again.

A hook of the user's is any code of theirs that runs in a pass: a TransformerLens hook, a PyTorch
hook before or after a module, or a replaced `forward`. The libraries' own hooks are not.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from interp.errors import unknown
from interp.sites import Site

Edit = Callable[[Tensor], Tensor | None]
"""Reads an activation, and may return another to take its place."""
Edits = Mapping[Site, Edit]
Activations = dict[Site, Tensor]

_REGISTERS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
"""Where PyTorch keeps a module's hooks."""
_registers_of = itemgetter(*_REGISTERS)
_LIBRARY_MODULES = ("torch.nn.", "transformer_lens.", "transformers.", "interp.")
_levels = itertools.count(1_000_000)
"""TransformerLens removes hooks by level, so each set of ours gets one to itself."""


class Hooks:
    """The hooks of one model.

    Args:
        roots: The model, and any module that it wraps without listing it.
        libraries: Prefixes of the Python modules whose hooks are not the user's.
    """

    def __init__(self, roots: Sequence[nn.Module], libraries: tuple[str, ...] = ()) -> None:
        self.roots = roots
        self.libraries = libraries

    @cached_property
    def modules(self) -> set[nn.Module]:
        """Every module. This is several times faster than `modules()`, which builds their names."""
        found: set[nn.Module] = set()
        waiting = list(self.roots)
        while waiting:
            module = waiting.pop()
            if module is not None and module not in found:
                found.add(module)
                waiting.extend(vars(module)["_modules"].values())
        return found

    @cached_property
    def points(self) -> Mapping[str, Any]:
        """TransformerLens's hook points by name."""
        return getattr(self.roots[0], "hook_dict", {})

    @cached_property
    def users_places(self) -> list[str]:
        """Where the user has hooks, as it was when this was first asked."""
        hooked = set(filter(self._has_users_hook, self.modules))
        places = self._names_of(hooked) if hooked else []
        if any(getattr(nn.modules.module, f"_global{register}") for register in _REGISTERS):
            places.append("every module")
        return places

    @property
    def in_words(self) -> str:
        """The first few of `users_places`, for a message."""
        return ", ".join(self.users_places[:4])

    def _names_of(self, modules: set[nn.Module]) -> list[str]:
        names: dict[nn.Module, str] = {}
        for root in self.roots:
            for path, module in root.named_modules():
                if module in modules:
                    own_name = module.name if isinstance(module, HookPoint) else None
                    names.setdefault(module, own_name or path or "the whole model")
        return list(names.values())

    def has_users_hook_at(self, site: Site) -> bool:
        return self._has_users_hook(self.points[str(site)])

    def users_functions(self) -> list[Any]:
        """The user's hooks themselves, in no fixed order."""
        found: list[Any] = []
        for module in filter(self._has_users_hook, self.modules):
            for register in _REGISTERS:
                found.extend(self._users_in(module, register).values())
            if "forward" in vars(module):
                found.append(vars(module)["forward"])
        return found

    def users_classes(self) -> set[type]:
        """The classes of module that the user wrote."""
        classes = {type(module) for module in self.modules}
        return {each for each in classes if not each.__module__.startswith(_LIBRARY_MODULES)}

    def _is_users(self, hook: Any) -> bool:
        while isinstance(hook, partial):
            hook = hook.func
        return not (getattr(hook, "__module__", None) or "").startswith(self.libraries)

    def _users_in(self, module: nn.Module, register: str) -> dict[int, Any]:
        """The user's hooks in one of a module's registers, by their keys there."""
        # TransformerLens wraps each function that it attaches, and keeps the function in a handle.
        wrapped = {handle.hook.id: handle.user_hook for handle in vars(module).get("fwd_hooks", ())}
        functions = {key: wrapped.get(key) or hook for key, hook in vars(module)[register].items()}
        return {key: function for key, function in functions.items() if self._is_users(function)}

    def _has_users_hook(self, module: nn.Module) -> bool:
        state = vars(module)
        if "forward" in state and self._is_users(state["forward"]):
            return True
        if not any(_registers_of(state)):
            return False
        return any(self._users_in(module, register) for register in _REGISTERS)

    @contextmanager
    def users_set_aside(self) -> Iterator[None]:
        """Take the user's hooks off for the length of a block."""
        modules = self.modules if self.users_places else ()
        originals = [
            (module, register, vars(module)[register])
            for module in modules
            for register in _REGISTERS
            if vars(module)[register]
        ]
        try:
            for module, register, hooks in originals:
                users = self._users_in(module, register)
                others = OrderedDict(item for item in hooks.items() if item[0] not in users)
                setattr(module, register, others)
            yield
        finally:
            for module, register, hooks in originals:
                setattr(module, register, hooks)

    @contextmanager
    def editing(self, edits: Edits, first: bool = False) -> Iterator[None]:
        """Attach hooks after the user's own, or else `first`, and take only these off again."""
        by_name = {str(site): edit for site, edit in edits.items()}
        for name in by_name:
            if name not in self.points:
                raise unknown("hook", name, self.points)
        level = next(_levels)
        self.users_places  # noqa: B018  # Found now, so that ours are not among them.
        try:
            for name, edit in by_name.items():
                self.points[name].add_hook(_as_hook(edit), level=level, prepend=first)
            yield
        finally:
            for name in by_name:
                self.points[name].remove_hooks("fwd", level=level)


def _as_hook(edit: Edit) -> Any:
    return lambda activation, hook: edit(activation)


def recorders(sites: Collection[Site], into: Activations, copy: bool = False) -> Edits:
    """Edits that keep the activation at each site.

    Ask for a `copy` where a later hook could overwrite the activation in place.
    """

    def record(site: Site, activation: Tensor) -> None:
        into[site] = activation.clone() if copy else activation

    return {site: partial(record, site) for site in sites}


def overwrite(where: Bool[Tensor, "..."], new: Tensor | float = 0.0) -> Edit:
    """An edit that puts `new` in the places marked."""
    return lambda old: torch.where(where, new, old)
