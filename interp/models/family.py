"""`Family`: all that a generic tool knows about a model.

A tool calls `family_of(model, task)` once, and from then on asks the family. It never looks at the
model's type.

Three extras are registered with `functools.singledispatch`, and tools do without them: faster
patched runs (`reruns`), running one more token (`extending`), and splitting a logit (`splits`).
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.errors import CheckpointError, InputError, UnsupportedError
from interp.limits import LOGIT_ELEMENTS, chunk_rows
from interp.models.hooks import Activations, Hooks, recorders
from interp.models.precision import device_of, flushing_denormals, in_float64, require_numbers
from interp.models.records import record_of
from interp.models.vocabulary import Vocabulary
from interp.sites import Site
from interp.tasks import get_task
from interp.tasks.base import Task
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs, NamedInput, require_in_range, require_text, to_batch

Model = nn.Module
"""A model of any family."""
TaskChoice = Task | str | None
"""A task, the name of a built-in one, or None for the one that the model records."""
Header = dict[str, Any]
Weights = dict[str, Tensor]

FAMILIES: list[type["Family"]] = []
"""Every subclass, in the order of definition."""


class Sizes(NamedTuple):
    """How large a model is, as far as its inputs and outputs show.

    >>> Sizes(tokens=11, outputs=11, positions=20, width=42).positions
    20

    Attributes:
        tokens: How many ids it reads.
        outputs: How many logits it gives for an answer.
        positions: The most tokens in one input.
        width: The numbers that it holds for each token, by which batches are cut into chunks.
        shortest: The fewest tokens in one input, for a model that cannot read short ones.
    """

    tokens: int
    outputs: int
    positions: int
    width: int
    shortest: int = 1


class Run(NamedTuple):
    """The model's own logits, and the activations that were asked for, after the user's hooks."""

    logits: Float[Tensor, "batch answering out"]
    activations: Activations


class Family(ABC):
    """One kind of model. Subclass it to give the generic tools a kind of your own.

    Defining the subclass registers it. It needs `accepts` and `sizes`, and for patching,
    `site_axes`. The rest has defaults for a module that maps `[batch, pos]` ids to
    `[batch, pos, output]` logits. An instance is one model with its task, and lasts for one call
    of a tool.

    >>> import interp
    >>> family = Family.of(interp.load_model("first-unique"))
    >>> family.sizes.outputs, family.run(family.read("?abac").toks).logits.shape
    (11, torch.Size([1, 5, 11]))

    Args:
        model: A model that this family `accepts`.
        task: Reads text and gives the right answers. Default: the one that the model records.
    """

    name: ClassVar[str] = "model"
    """What messages call one such model."""
    advice: ClassVar[str] = "evaluate, patch and find_adversarial"
    """The tools to suggest, when one that is for another family is called."""
    answers_once: ClassVar[bool] = False
    """Whether it answers at the last position only. Its logits may then be `[batch, output]`."""
    works_in_place: ClassVar[bool] = True
    """Whether its pass may overwrite an activation after the hook, so that ours must be copies."""
    private_axes: ClassVar[tuple[str, ...]] = ()
    """Axes of a site whose entries stand for other things in each input, as a graph's vertices."""

    def __init_subclass__(cls) -> None:
        FAMILIES.append(cls)

    def __init__(self, model: Model, task: TaskChoice = None) -> None:
        self.model = model
        if isinstance(task, str):
            task = get_task(task)
        if not isinstance(task, Task | None):
            raise InputError(f"task must be a Task or the name of one, got {task!r}.")
        self.task = task or record_of(model).task or self.default_task()
        if self.task is not None:
            self.require_fit(self.task)

    @classmethod
    def of(cls, model: Model, task: TaskChoice = None) -> Self:
        """`family_of`, for a tool that works on this family only."""
        family = family_of(model, task)
        if not isinstance(family, cls):
            raise UnsupportedError(
                f"This tool is for {cls.name}s. For a {family.name}, see {family.advice}."
            )
        return family

    # What a subclass must say

    @staticmethod
    @abstractmethod
    def accepts(model: object) -> bool:
        """Whether a model is of this kind."""

    @property
    @abstractmethod
    def sizes(self) -> Sizes:
        """Those of this model."""

    # Its task

    def default_task(self) -> Task | None:
        """The task of a model that records none."""
        return None

    def require_fit(self, task: Task) -> None:
        """Refuse a task that the model cannot be for."""
        sizes = self.sizes
        same_tokens = sizes.tokens == len(task.vocab) and sizes.outputs == len(task.outputs)
        if not same_tokens or sizes.positions < task.seq_len:
            raise InputError(
                f"The model and the task do not match: {task.name} has {len(task.vocab)} tokens, "
                f"{len(task.outputs)} outputs and {task.seq_len} positions, and the model has "
                f"{sizes.tokens}, {sizes.outputs} and {sizes.positions}."
                + task.advice_on_sizes(sizes.positions)
            )

    def require_task(self) -> Task:
        """The task, for a tool that cannot do without one."""
        if self.task is None:
            raise InputError("This model records no task, so pass one as task=.")
        return self.task

    def require_same_split(self) -> Task:
        """The task, unless it splits its inputs otherwise than the model's training did."""
        task = self.require_task()
        trained_on = record_of(self.model).training.get("split")
        in_hand = task.split_record()
        if trained_on and in_hand and trained_on != in_hand:
            raise InputError(
                f"The model was trained on the split {trained_on}, and {task.name} has {in_hand}, "
                "so inputs that it holds out may have been trained on. Give the task the model's "
                "split, or train_share=1 to use all the inputs."
            )
        return task

    @property
    def split_caveat(self) -> str:
        """For a figure that is called held-out or training: why it may be neither, if so."""
        if record_of(self.model).training.get("split"):
            return ""
        return "The model records no split, so it may have been trained on both sides."

    # Reading inputs

    def read(self, inputs: Inputs) -> Batch:
        """A user's inputs, checked, without padding, and on the model's device."""
        batch = to_batch(inputs, self.encode)
        self.require_readable(batch)
        return batch.to(self.device)

    def encode(self, text: str | NamedInput) -> Int[Tensor, "1 pos"]:
        """The ids of one input that is not ids already."""
        if self.task is None:
            require_text(text)
            raise InputError("This model has no task or tokenizer to read text: pass token ids.")
        return self.task.encode(text)

    def require_readable(self, batch: Batch) -> None:
        """Refuse ids or lengths that the model has no room for."""
        require_in_range(batch.toks, self.sizes.tokens)
        if batch.length > self.sizes.positions:
            raise InputError(
                f"The input has {batch.length} tokens, and the model reads at most "
                f"{self.sizes.positions}."
            )
        if (least := int(batch.lengths.min())) < self.sizes.shortest:
            raise InputError(
                f"An input has {least} tokens, and the model reads at least {self.sizes.shortest}."
            )

    def vocabulary(self) -> Vocabulary:
        """The text of the input tokens."""
        return Vocabulary(self.sizes.tokens, self.task.vocab if self.task else None)

    def outputs(self, length: int) -> Vocabulary:
        """The text of the outputs, on inputs this long."""
        return Vocabulary(self.sizes.outputs, self.task.outputs if self.task else None)

    def show(self, toks: Int[Tensor, " pos"]) -> str:
        """One input as text."""
        if self.task is None:
            return " ".join(map(str, toks.tolist()))
        return self.task.show(toks)

    # Running

    @cached_property
    def device(self) -> torch.device:
        return device_of(self.model)

    @cached_property
    def dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype

    @property
    def is_causal(self) -> bool:
        """Whether each position's logits depend on no later token. Saying no is always safe."""
        return False

    @property
    def rounds_to_float32(self) -> bool:
        """Whether some step is computed in float32, whatever the dtype of the weights."""
        return False

    @cached_property
    def hooks(self) -> Hooks:
        return Hooks([self.model])

    def logits(
        self, toks: Int[Tensor, "batch pos"], **options: Any
    ) -> Float[Tensor, "batch answering out"]:
        """One forward pass. The positions that have logits are always the last ones."""
        logits = self.model(toks, **options)
        if self.answers_once:
            logits = logits.reshape(len(toks), -1, logits.shape[-1])[:, -1:]
        expected = [len(toks), 1 if self.answers_once else toks.shape[1], self.sizes.outputs]
        if list(logits.shape) != expected:
            raise UnsupportedError(
                f"Expected logits of shape {expected}, got {list(logits.shape)}. Check the sizes "
                f"of {type(self).__name__}, set its answers_once, or give it a `logits` method."
            )
        return logits

    @contextmanager
    def inspecting(self) -> Iterator[None]:
        """Evaluation mode and no gradients, for the length of a block."""
        training = [module for module in self.hooks.modules if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad(), flushing_denormals():
                yield
        finally:
            for module in training:
                module.training = True

    @property
    def may_overwrite(self) -> bool:
        """Whether the model or a hook of the user's could change an activation that we keep."""
        return self.works_in_place or bool(self.hooks.users_places)

    @contextmanager
    def recording(self, sites: Collection[Site]) -> Iterator[Activations]:
        """Inspect the model, and keep what a pass inside the block gives at these sites."""
        activations: Activations = {}
        edits = recorders(sites, activations, copy=self.may_overwrite)
        with self.inspecting(), self.hooks.editing(edits):
            yield activations
        for site in sites:
            if site not in activations:
                raise UnsupportedError(f"This tool needs {site}, which this model never runs.")

    def run(
        self, toks: Int[Tensor, "batch pos"], sites: Collection[Site] = (), **options: Any
    ) -> Run:
        """The model's own pass, which leaves it as it was found."""
        with self.recording(sites) as activations:
            logits = require_numbers(self.logits(toks, **options))
        return Run(logits, activations)

    def activations(self, toks: Int[Tensor, "batch pos"], sites: Collection[Site]) -> Activations:
        """As `run`, for a tool that needs no logits. A family may stop the pass early."""
        return self.run(toks, sites).activations

    def rows_per_chunk(self, toks: Int[Tensor, "batch pos"], outputs: int | None = None) -> int:
        """How many such inputs to run at once, with all the logits or only so many `outputs`."""
        length = toks.shape[1]
        outputs = outputs or self.sizes.outputs
        by_logits = LOGIT_ELEMENTS // (length * outputs)
        return max(1, min(by_logits, chunk_rows(self.largest_activation(length))))

    def largest_activation(self, length: int) -> int:
        """About how many numbers it has, for one input of this length."""
        return 2 * length * self.sizes.width

    def in_float64(self) -> Self:
        """A copy of the model in double precision, with the user's hooks and the same task."""
        return type(self)(in_float64(self.model), self.task)

    def strangers(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """As many other inputs. Running these beside them shows whether a hook mixes the rows."""
        return toks.roll(1, dims=1)

    def probe_tokens(self, length: int = 128, rows: int = 4) -> Int[Tensor, "batch pos"]:
        """A few fixed random inputs, for comparing the model with a copy or a reading of it."""
        length = max(self.sizes.shortest, min(self.sizes.positions, length))
        generator = torch.Generator().manual_seed(0)
        return torch.randint(self.sizes.tokens, (rows, length), generator=generator).to(self.device)

    # Patching

    def site_axes(self, length: int) -> dict[Site, tuple[str, ...]]:
        """The sites that can be patched on inputs this long, with their axes after the batch."""
        return {}

    def state_sites(self, length: int) -> list[Site]:
        """Its state after 0, 1, … layers, for a probe to read. Default: every site, in order."""
        return list(self.site_axes(length))

    def axis_labels(self, inputs: Inputs, batch: Batch) -> Mapping[str, Sequence[Hashable]]:
        """Labels for the axes of a site that are not to be numbered from 0."""
        return {}

    def require_aligned(self, clean: Batch, corrupt: Batch) -> None:  # noqa: B027
        """Refuse inputs of equal lengths whose activations still cannot stand in for each other."""

    def require_patchable(self, toks: Int[Tensor, "1 pos"], site: Site) -> None:  # noqa: B027
        """Refuse a site that would take a patch and drop it."""

    # Files

    checkpoint_kind: ClassVar[str | None] = None
    """What a checkpoint's header calls the family, if it can be saved."""
    suffixes: ClassVar[tuple[str, ...]] = ()
    """Those of the other kinds of file that `read_file` takes."""

    def settings(self) -> object:
        """All that decides what the model computes, besides its weights and hooks."""
        return repr(self.model)

    def describe(self) -> tuple[Header, Weights]:
        """The model's own part of a checkpoint, from which `rebuild` makes it again."""
        raise CheckpointError(f"its family, {type(self).__name__}, has no `describe`.")

    @classmethod
    def rebuild(cls, header: Header, weights: Weights) -> Model:
        """The model that `describe` described, on the CPU."""
        raise CheckpointError(f"its family, {cls.__name__}, has no `rebuild`.")

    @classmethod
    def read_config(cls, config: object, fields: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """What `load_model` was told about a file, or None if the family's files say it all."""
        return None

    @classmethod
    def read_file(cls, path: Path, stated: Mapping[str, Any] | None) -> tuple[Header, Weights]:
        """A file with one of the `suffixes`, as a checkpoint's header and weights."""
        raise CheckpointError(f"{cls.__name__} has no `read_file`.")

    def folded(self, header: Header, weights: Weights) -> Model:
        """For `load_model(fold=True)`: the same function, with weights that are easier to read."""
        return self.model


def family_of(model: Model, task: TaskChoice = None) -> Family:
    """A model as the tools see it. The family that was defined last is asked first."""
    for family in reversed(FAMILIES):
        if family.accepts(model):
            return family(model, task)
    known = " or ".join(dict.fromkeys(f"a {family.name}" for family in FAMILIES))
    raise InputError(
        f"Expected {known}, got {type(model).__name__}. interp.load_model turns a name or a path "
        "into a model, and a subclass of interp.Family adds a kind of your own."
    )
