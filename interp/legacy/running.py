"""Running any model on behalf of a tool, and leaving it as it was found."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.legacy.hooks import all_modules, editing, hooked_sites, recorders
from interp.limits import LOGIT_ELEMENTS, chunk_rows
from interp.models.pair.model import PairModel
from interp.models.pair.start import find_slots
from interp.models.transformer.versions import Model, is_bridge, is_transformer
from interp.tasks.base import Answers
from interp.tasks.search.layout import size_of


def device_of(model: Model) -> torch.device:
    return next(model.parameters()).device


def in_float64(model: Model) -> Model:
    """A copy of any model in double precision, with the user's hooks. MPS has no such dtype."""
    precise = copy.deepcopy(model)
    if device_of(model).type == "mps":
        precise = precise.to("cpu")
    precise = precise.double()
    if hasattr(precise.cfg, "dtype"):
        precise.cfg.dtype = torch.float64
    return precise


def forward(model: Model, toks: Int[Tensor, "batch pos"], **options: Any) -> Tensor:
    """The model's own logits, with every token read."""
    if not is_transformer(model) or is_bridge(model):
        return model(toks, **options)
    if getattr(model.tokenizer, "padding_side", None) == "left":  # It would guess at a mask.
        options["attention_mask"] = torch.ones_like(toks)
    if model.cfg.positional_embedding_type != "alibi":
        return model(toks, **options)
    # It keeps the ALiBi bias of its longest input, and cuts a shifted one from that for the others.
    kept = [block.attn.alibi for block in model.blocks]
    try:
        for block in model.blocks:
            block.attn.alibi = None
        return model(toks, **options)
    finally:
        for block, bias in zip(model.blocks, kept, strict=True):
            block.attn.alibi = bias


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
def inspecting(model: Model) -> Iterator[None]:
    """Evaluation mode for the length of a block."""
    training = [module for module in all_modules(model) if module.training]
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
    keep = recorders(names, cache, copy=bool(names and hooked_sites(model)))
    with inspecting(model), editing(model, keep):
        logits = require_numbers(forward(model, toks, **options))
    if is_transformer(model):
        require_recorded(names, cache)
    return logits, cache


def require_recorded(names: Collection[str], cache: Collection[str]) -> None:
    if silent := [name for name in names if name not in cache]:
        raise UnsupportedError(f"This tool needs {silent[0]}, which this model never runs.")


def probe_tokens(model: Model, length: int = 128, rows: int = 4) -> Int[Tensor, "batch pos"]:
    """A few fixed random inputs, for comparing a Transformer with a copy or a view of it."""
    shape = (rows, min(model.cfg.n_ctx, length))
    toks = torch.randint(len(model.embed.W_E), shape, generator=torch.Generator().manual_seed(0))
    return toks.to(device_of(model))


def tolerance(dtype: torch.dtype) -> float:
    """The relative error put down to rounding: 4e-10 in float64, and 7e-5 in float32."""
    return torch.finfo(dtype).eps ** 0.6


def require_numbers(logits: Tensor) -> Tensor:
    if not logits.detach().max() < torch.inf:
        raise UnsupportedError(
            "The model's logits hold NaN or infinity. Check its weights and hooks, and in half "
            "precision try model.float()."
        )
    return logits


def rows_per_chunk(model: Model, toks: Int[Tensor, "batch pos"], outputs: int | None = None) -> int:
    """How many such inputs to run at once, if all logits are computed or only so many `outputs`."""
    if isinstance(model, PairModel):
        n = min(size_of(toks.shape[1]), find_slots(toks[:256]).names.shape[1])
        return chunk_rows(2 * model.cfg.d_state * n * n)
    cfg, length = model.cfg, toks.shape[1]
    rows = chunk_rows(length * max(2 * cfg.d_model, cfg.n_heads * length))
    logits = length * (outputs or max(cfg.d_vocab_out, 1))
    return max(1, min(rows, LOGIT_ELEMENTS // logits))


def answer_logits(
    model: Model, toks: Int[Tensor, "batch pos"], answers: Answers, **options: Any
) -> Float[Tensor, "answer out"]:
    """The model's logits wherever an answer counts, from one forward pass."""
    return at_answers(forward(model, toks, **options), answers)


def at_answers(logits: Tensor, answers: Answers) -> Float[Tensor, "answer out"]:
    if logits.ndim == 3:
        return logits[answers.rows, answers.positions]
    markers = answers.valid.shape[1] - logits.shape[1]
    return F.pad(logits[answers.rows], (0, markers), value=-torch.inf)


def widened(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """The values in at least float32, since sums and softmaxes lose too much in half precision."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
