"""The restricted and the excluded loss, by which Nanda et al. (2023) followed grokking."""

from collections.abc import Collection

import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import InputError, UnsupportedError
from interp.features.fourier import frequency_of_each
from interp.limits import require_memory
from interp.models.completing import logits_in_chunks
from interp.models.family import Model, TaskChoice, family_of
from interp.models.scoring import answer_loss
from interp.results import Labelled
from interp.tasks.base import Task
from interp.tasks.prompts import PromptTask

BYTES_PER_LOGIT = 64
"""With its transforms."""


def frequency_losses(
    model: Model, frequencies: Collection[int], *, task: TaskChoice = None
) -> Labelled:
    """Test whether a model's answers rest on a few frequencies, by keeping or removing just those.

    The logits for every pair (a, b) are split into waves. Those of frequency k in both a and b,
    such as cos(k (a + b)), are k's part. The *restricted* loss keeps only the key frequencies'
    parts and the mean. The *excluded* loss removes those parts.

    >>> import interp
    >>> model = interp.load_model("modular-addition")
    >>> losses = frequency_losses(model, interp.spectrum(model).key_frequencies)
    >>> bool(losses["restricted"] < 0.01 < 1 < losses["excluded"])
    True

    Args:
        model: Any model.
        frequencies: The key ones, such as those of `spectrum` on the trained model.
        task: A `PromptTask` with two free positions and one answer. Default: the model's own.

    Returns:
        The "restricted" loss beside the plain "held-out" one, on the same pairs; and the "excluded"
        loss beside the plain "training" one. With no split, all four are over every pair.
    """
    family = family_of(model, task)
    asked = _require_two_numbers(family.require_same_split().whole)
    sizes = [asked.format.sizes[position] for position in asked.format.free]
    wanted = _checked(frequencies, min(sizes) // 2)
    n_logits = asked.format.count * len(asked.outputs)
    require_memory("The logits of every pair", BYTES_PER_LOGIT * n_logits, "Use a smaller task.")

    prompts = asked.format.numbered(range(asked.format.count))
    logits = logits_in_chunks(family, prompts)[:, -1].double()
    key_part = _part_at(logits.view(*sizes, -1), wanted).view_as(logits)
    valid = asked.answers(prompts).valid
    training = asked.training.accepts(prompts)
    held_out = asked.held_out.accepts(prompts)
    losses = {
        "restricted": answer_loss(key_part + logits.mean(0), valid)[held_out],
        "held-out": answer_loss(logits, valid)[held_out],
        "excluded": answer_loss(logits - key_part, valid)[training],
        "training": answer_loss(logits, valid)[training],
    }
    return Labelled("Loss", torch.stack([x.mean() for x in losses.values()]), {"loss": [*losses]})


def _require_two_numbers(task: Task) -> PromptTask:
    if isinstance(task, PromptTask) and len(task.format.free) == 2 and task.answer_length == 1:
        has_every_pair = task.listed is not None and len(task.listed) == task.format.count
        if has_every_pair and not task.distinct:
            return task
    raise UnsupportedError(
        "These losses need a PromptTask whose prompts are every pair of tokens at two positions, "
        f"with one token as the answer. {task.name} is not one."
    )


def _checked(frequencies: Collection[int], highest: int) -> Tensor:
    if not isinstance(frequencies, Collection):
        raise InputError("Expected a list of frequencies, such as a spectrum's .key_frequencies.")
    wanted = torch.as_tensor([*frequencies]).flatten()
    if not len(wanted) or wanted.is_floating_point() or wanted.min() < 1 or wanted.max() > highest:
        raise InputError(f"Expected some frequencies from 1 to {highest}, got {frequencies}.")
    return wanted


def _part_at(logits: Float[Tensor, "a b out"], frequencies: Tensor) -> Float[Tensor, "a b out"]:
    of_a = frequency_of_each(logits.shape[0])[:, None, None]
    of_b = frequency_of_each(logits.shape[1])[None, :, None]
    is_kept = (of_a == of_b) & torch.isin(of_a, frequencies)
    return torch.fft.ifft2(
        torch.fft.fft2(logits, dim=(0, 1)) * is_kept, dim=(0, 1)
    ).real.contiguous()
