"""Running any model on behalf of a tool, and leaving it as it was found."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interp.errors import InputError, UnsupportedError, unknown
from interp.limits import chunk_rows
from interp.models.pair_model import PairModel
from interp.models.pair_start import find_slots
from interp.models.records import record_of, require_model
from interp.models.transformer import Model
from interp.tasks.base import Answers, require_in_range, to_tokens
from interp.tasks.search.layout import size_of

Edit = Callable[[Tensor], Tensor | None]
"""Reads an activation, and may return another to take its place."""

_hook_levels = itertools.count(1_000_000)


def device_of(model: Model) -> torch.device:
    return next(model.parameters()).device


def as_tokens(model: Model, inputs: Any) -> Int[Tensor, "batch pos"]:
    """Anything a user would pass as input, as a checked batch on the model's device."""
    require_model(model)
    if isinstance(model, PairModel):
        return to_tokens(inputs, model.encode).to(device_of(model))

    def encode(text: Any) -> Tensor:
        if (task := record_of(model).task) is not None:
            return task.encode(text)
        if getattr(model, "tokenizer", None) is None:
            raise InputError("This model has no task or tokenizer to read text: pass token ids.")
        if not text:
            raise InputError("The input is empty: expected at least one token.")
        return model.to_tokens(text, truncate=False)

    toks = to_tokens(inputs, encode)
    require_in_range(toks, len(model.embed.W_E))
    if toks.shape[1] > model.cfg.n_ctx:
        raise InputError(
            f"The input has {toks.shape[1]} tokens, and the model reads at most {model.cfg.n_ctx}."
        )
    return toks.to(device_of(model))


def hooked_sites(model: Model) -> list[str]:
    """Where the user has forward hooks on the model."""
    return [
        getattr(m, "name", None) or name for name, m in model.named_modules() if m._forward_hooks
    ]


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Saturated gates and attention give denormal numbers, which slow a CPU many times over."""
    was_flushing = bool(torch.tensor(1e-30) * 1e-10 == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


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


@contextmanager
def inspecting(model: Model) -> Iterator[None]:
    """Evaluation mode for the length of a block."""
    training: list[nn.Module] = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), flushing_denormals():
            yield
    finally:
        for module in training:
            module.training = True


def run_cached(
    model: Model, toks: Int[Tensor, "batch pos"], names: Collection[str], **options: Any
) -> tuple[Tensor, dict[str, Tensor]]:
    """The model's own logits, and the named activations after the user's hooks."""
    cache: dict[str, Tensor] = {}
    with inspecting(model), editing(model, recorders(names, cache)):
        return require_numbers(model(toks, **options)), cache


def recorders(names: Collection[str], cache: dict[str, Tensor]) -> dict[str, Edit]:
    """Hooks that put each named activation into `cache`."""
    return {name: partial(cache.__setitem__, name) for name in names}


def overwrite(where: Bool[Tensor, "..."], new: Tensor | float = 0.0) -> Edit:
    """An edit that puts `new` in the places marked."""
    return lambda old: torch.where(where, new, old)


def probe_tokens(model: Model) -> Int[Tensor, "batch pos"]:
    """A few fixed random inputs, for comparing a Transformer with a copy or a view of it."""
    shape = (4, min(model.cfg.n_ctx, 128))
    return torch.randint(len(model.embed.W_E), shape, generator=torch.Generator().manual_seed(0))


def same_predictions(model: Model, other: Model) -> bool:
    """Whether two Transformers give the same probabilities, up to rounding."""
    toks = probe_tokens(model)
    ours, theirs = (
        run_cached(m, toks.to(device_of(m)), ())[0].log_softmax(-1).cpu() for m in (model, other)
    )
    allowed = max(torch.finfo(ours.dtype).eps, 1e-7) ** 0.5 * ours.abs().max()
    return bool((ours - theirs).abs().max() <= allowed)


def require_numbers(logits: Tensor) -> Tensor:
    if not logits.detach().max() < torch.inf:
        raise UnsupportedError(
            "The model's logits hold NaN or infinity. Check its weights and hooks, and in half "
            "precision try model.float()."
        )
    return logits


def rows_per_chunk(model: Model, toks: Int[Tensor, "batch pos"]) -> int:
    if isinstance(model, PairModel):
        n = min(size_of(toks.shape[1]), find_slots(toks[:256]).names.shape[1])
        return chunk_rows(2 * model.cfg.d_state * n * n)
    cfg, length = model.cfg, toks.shape[1]
    return chunk_rows(length * max(2 * cfg.d_model, cfg.n_heads * length))


def answer_logits(
    model: Model, toks: Int[Tensor, "batch pos"], answers: Answers, **options: Any
) -> Float[Tensor, "answer out"]:
    """The model's logits wherever an answer counts, from one forward pass."""
    return at_answers(model(toks, **options), answers)


def at_answers(logits: Tensor, answers: Answers) -> Float[Tensor, "answer out"]:
    if logits.ndim == 3:
        return logits[answers.rows, answers.positions]
    markers = answers.valid.shape[1] - logits.shape[1]
    return F.pad(logits[answers.rows], (0, markers), value=-torch.inf)
