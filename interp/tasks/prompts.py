"""Tasks in which a prompt of a fixed format is followed by its answer."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError, require_count
from interp.tasks.base import Dataset, Part, Task
from interp.tasks.formats import Format, Prompts, Slot
from interp.tasks.inputs import Inputs, NamedInput, require_text, to_tokens
from interp.tasks.minimal_pairs import Pairs, minimal_pairs
from interp.tasks.prompt_checks import (
    require_answers,
    require_choices,
    require_inputs,
    with_whole_numbers,
)
from interp.tasks.rejection import draw_accepted
from interp.tasks.splits import ListedSplit, RandomSplit, Split

MOST_LISTED = 2**20
"""A format with no more prompts than this is listed. Splits depend on it, so it never changes."""
EDIT_TRIES = 8


class PromptTask(Task):
    """A task that gives a prompt and asks for its answer. Subclass it to study one of your own.

    Say what may stand at each position of the `prompt`, and write `complete`. Sampling, labels,
    edits, shrinking, enumeration, minimal pairs and a train/test split all follow from that.

    >>> class Reverse(PromptTask):
    ...     vocab = "abc>"
    ...     prompt = ["abc", "abc", "abc", ">"]
    ...     answer_length = 3
    ...
    ...     def complete(self, prompts):  # Ids, [batch, pos], to ids, [batch, answer_length].
    ...         return prompts[:, :3].flip(1)
    >>> Reverse().dataset("abb>")
    An input of Reverse: abb>bba

    An answer of several tokens follows the prompt in the input, and each of its tokens is asked for
    at the position before. An answer of one token is asked for at the prompt's last position, and
    the input ends there.

    Write `allows` for a rule that prompts must obey, and `draw_prompts` if they should not all be
    equally likely.

    Attributes:
        vocab: The text of each input token, by id. A string gives one token for each character.
        prompt: What may stand at each position: a token, a string of one-character tokens, or a
            list of tokens, each given by its text or its id.
        answer_length: The tokens in an answer. Default: 1.
        outputs: The text of each answer token, by id. Default: `vocab`.
        distinct: Whether the positions that have a choice must all hold different tokens.
        seq_len: Tokens in an input. Set it to say whether the answer's last token is one of them.
        train_share: The share of the prompts that training may use. Default: 0.8. The others are
            held out, and with 1 there are none.
        split_seed: Another gives another split.
        train_prompts: The prompts for training, in place of a random share.
    """

    prompt: Sequence[Slot]
    answer_length: int = 1
    distinct: bool = False
    train_share: float = 0.8
    split_seed: int = 0
    train_prompts: Inputs | None = None
    takes_beginnings = True

    def __setattr__(self, name: str, value: Any) -> None:
        """A change forgets all that was worked out before it: every cached property of ours."""
        for derived, member in vars(PromptTask).items():
            if isinstance(member, cached_property):
                vars(self).pop(derived, None)
        super().__setattr__(name, value)

    # What a subclass says

    @abstractmethod
    def complete(self, prompts: Prompts) -> Int[Tensor, "batch answer"]:
        """Each prompt's right answer, as ids of `outputs`. For one token, `[batch]` will do."""

    def allows(self, prompts: Prompts) -> Bool[Tensor, " batch"]:
        """Which prompts of the format are prompts of the task. Default: all."""
        return torch.ones(len(prompts), dtype=torch.bool)

    def draw_prompts(self, size: int, generator: torch.Generator) -> Prompts:
        """Random prompts of the format. Those that a rule or the split forbids are then dropped."""
        if self.listed is None:
            return self.format.draw(size, generator)
        return self.listed[torch.randint(len(self.listed), (size,), generator=generator)]

    # The shape of an input

    @cached_property
    def format(self) -> Format:
        """What `prompt` and `distinct` describe."""
        for name in ("vocab", "prompt"):
            if not hasattr(self, name):
                raise InputError(f"{self.name} must set `{name}`.")
        require_count("answer_length", self.answer_length)
        for name in ("vocab", "outputs"):
            words = getattr(self, name)
            if not all(isinstance(x, str) and x for x in words) or len(set(words)) < len(words):
                raise InputError(f"{self.name}.{name} must hold a different string for each token.")
        return Format(self.prompt, self.vocab, self.distinct)

    @property
    def seq_len(self) -> int:
        """Tokens in an input."""
        is_read_back = self.answer_length > 1
        usual = len(self.format) + (self.answer_length if is_read_back else 0)
        return vars(self).get("seq_len", usual)

    @seq_len.setter
    def seq_len(self, length: int) -> None:
        vars(self)["seq_len"] = length

    @cached_property
    def answer_positions(self) -> range:
        """Where each token of the answer is asked for."""
        first = len(self.format) - 1
        positions = range(first, first + self.answer_length)
        if self.seq_len not in (positions.stop, positions.stop + 1):
            raise InputError(
                f"{self.name} has a prompt of {len(self.format)} tokens and an answer of "
                f"{self.answer_length}, so its seq_len is {positions.stop + 1}, or "
                f"{positions.stop} without the answer's last token; got {self.seq_len}."
            )
        return positions

    @cached_property
    def alphabet(self) -> Sequence[int]:
        """Empty, since inputs are not free strings."""
        return ()

    @property
    def shows_answers(self) -> bool:
        return self.seq_len > len(self.format)

    def advice_on_sizes(self, positions: int) -> str:
        if positions == self.answer_positions.stop < self.seq_len:
            return f" If the model never reads the answer's last token, set seq_len = {positions}."
        return ""

    @cached_property
    def token_of_output(self) -> Int[Tensor, " out"]:
        """The id under which each output is read back."""
        ids = {word: token for token, word in enumerate(self.vocab)}
        for word in self.outputs:
            if word not in ids:
                raise InputError(
                    f"{self.name}'s answers follow the prompt in the input, so each of its outputs "
                    f"must be in its vocab, and {word!r} is not."
                )
        return torch.tensor([ids[word] for word in self.outputs])

    # Answers

    def answer_to(self, prompts: Prompts) -> Int[Tensor, "batch answer"]:
        """`complete`, once it is checked."""
        if not len(prompts):
            return prompts.new_empty(0, self.answer_length)
        given = self.complete(prompts.clone())  # It may work in place.
        return require_answers(self, given, len(prompts))

    def scored_tokens(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch answer"]:
        """Which tokens of each answer count. A subclass's `counts` may leave some out."""
        scored = self.scored(toks)
        in_answers = scored[:, self.answer_positions.start : self.answer_positions.stop]
        if in_answers.count_nonzero() < scored.count_nonzero():
            raise InputError(
                f"{self.name} scores positions outside its answer, which is asked for at "
                f"{list(self.answer_positions)}."
            )
        return in_answers

    @property
    def has_one_completion(self) -> bool:
        """Whether `complete` says all that is right: no `label` or `answers` of a subclass adds."""
        return self.has_one_answer and type(self).label is PromptTask.label

    def with_answers(self, prompts: Prompts) -> Int[Tensor, "batch longer"]:
        """Whole inputs: the prompts, and as much of their answers as an input holds."""
        return self.followed_by(prompts, self.answer_to(prompts))

    def followed_by(
        self, prompts: Prompts, answer: Int[Tensor, "batch answer"]
    ) -> Int[Tensor, "batch longer"]:
        """As `with_answers`, for answers that are in hand."""
        n_shown = self.seq_len - self.answer_positions.start - 1
        if n_shown == 0:
            return prompts
        shown = self.token_of_output.to(prompts.device)[answer[:, :n_shown]]
        return torch.cat([prompts, shown], dim=1)

    def prompts_of(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch prompt"]:
        """The prompt that each input begins with."""
        if toks.shape[1] < len(self.format):
            raise InputError(
                f"A prompt of {self.name} has {len(self.format)} tokens, and "
                f"{self.show(toks[0])!r} has {toks.shape[1]}."
            )
        return toks[:, : len(self.format)]

    def where_asked(
        self, toks: Int[Tensor, "batch pos"], values_of: Callable[[Prompts], Tensor]
    ) -> Tensor:
        """A value for each token of the answer, where that token is asked for, and 0 elsewhere."""
        values = values_of(self.prompts_of(toks))
        reached = range(toks.shape[1])[self.answer_positions.start : self.answer_positions.stop]
        laid_out = values.new_zeros(toks.shape)
        laid_out[:, reached.start : reached.stop] = values[:, : len(reached)]
        return laid_out

    def label(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        return self.where_asked(toks, self.answer_to)

    def counts(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        counts = torch.zeros_like(toks, dtype=torch.bool)
        counts[:, self.answer_positions.start : self.answer_positions.stop] = True
        return counts

    def labelling_fault(self, toks: Int[Tensor, "batch pos"]) -> str | None:
        try:
            self.prompts_of(toks)
        except InputError as error:
            return str(error)
        return None

    # Which prompts there are

    def accepts(self, prompts: Prompts, known_to_fit: bool = False) -> Bool[Tensor, " batch"]:
        """Which prompts are of the format, obey the rule, and are in this `part` of the split.

        Prompts that are `known_to_fit` came from the format, so they have its choices.
        """
        accepted = ~self.format.repeats(prompts) if known_to_fit else self.format.fits(prompts)
        if type(self).allows is not PromptTask.allows and accepted.any():
            fitting = accepted.nonzero()[:, 0]  # The user's rule sees no prompt that is malformed.
            accepted[fitting] = self.obey_rule(prompts[fitting])
        if self.part is not None and self.split is not None:
            accepted &= self.split.is_training(prompts) == (self.part is Part.TRAINING)
        return accepted

    def obey_rule(self, prompts: Prompts) -> Bool[Tensor, " batch"]:
        """`allows`, once it is checked."""
        allowed = torch.as_tensor(self.allows(prompts.clone()))
        if allowed.shape != (len(prompts),):
            raise InputError(
                f"{self.name}.allows must give True or False for each prompt, [{len(prompts)}], "
                f"but gave {list(allowed.shape)}."
            )
        return allowed.bool()

    @cached_property
    def listed(self) -> Prompts | None:
        """Every prompt that the task `accepts`, or None if there are too many to hold."""
        if self.part is Part.TRAINING and isinstance(self.split, ListedSplit):
            return self.split.prompts
        if self.format.count > MOST_LISTED:
            return None
        prompts = self.format.numbered(range(self.format.count))
        accepted = prompts[self.accepts(prompts)]
        if not len(accepted):
            raise InputError(f"{self.name} has no {self.part or 'allowed'} prompts.")
        return accepted

    def every_input(self) -> Int[Tensor, "batch pos"] | None:
        return None if self.listed is None else self.with_answers(self.listed)

    def draw(self, size: int, generator: torch.Generator) -> Int[Tensor, "batch pos"]:
        def some_accepted(count: int) -> Prompts:
            prompts = torch.as_tensor(self.draw_prompts(count, generator)).long()
            if prompts.shape != (count, len(self.format)):
                raise InputError(
                    f"{self.name}.draw_prompts must give {[count, len(self.format)]} ids, "
                    f"but gave {list(prompts.shape)}."
                )
            require_choices(self, prompts)
            return prompts[self.accepts(prompts)]

        wanted = f"were {self.part or 'allowed'} ones of {self.name}"
        remedy = "Loosen `allows`, or write a `draw_prompts` that obeys it."
        return self.with_answers(draw_accepted(some_accepted, size, wanted, remedy))

    def sample_to_judge(self, size: int, seed: int) -> Int[Tensor, "batch pos"]:
        has_own_draw = type(self).draw_prompts is not PromptTask.draw_prompts
        if self.listed is None or has_own_draw:
            return super().sample_to_judge(size, seed)
        require_count("size", size)
        generator = torch.Generator().manual_seed(seed)
        chosen = torch.randperm(len(self.listed), generator=generator)[:size]
        return self.with_answers(self.listed[chosen])

    # The split

    @cached_property
    def split(self) -> Split | None:
        """Says which prompts are for training."""
        if self.train_prompts is not None:
            toks = to_tokens(self.train_prompts, self.encode).cpu()
            self.check(toks)
            return ListedSplit(self.prompts_of(toks))
        share = self.train_share
        if not isinstance(share, int | float) or not 0 < share <= 1:
            raise InputError(f"train_share must be above 0 and at most 1, got {share!r}.")
        require_count("split_seed", self.split_seed, least=0)
        return None if share == 1 else RandomSplit(share, self.split_seed, self.whole.listed)

    def split_record(self) -> dict[str, Any] | None:
        return None if self.split is None else self.split.record()

    @cached_property
    def training(self) -> Self:
        return self._only(Part.TRAINING)

    @cached_property
    def held_out(self) -> Self:
        return self._only(Part.HELD_OUT)

    @property
    def whole(self) -> Self:
        return vars(self).get("_whole", self)

    def _only(self, part: Part) -> Self:
        if self.split is None:
            return self
        narrowed = copy.copy(self.whole)
        for of_the_whole in ("listed", "training", "held_out"):
            vars(narrowed).pop(of_the_whole, None)
        vars(narrowed).update(part=part, _whole=self.whole)
        return narrowed

    # Changing an input

    def edit(
        self, toks: Int[Tensor, "batch pos"], generator: torch.Generator
    ) -> Int[Tensor, "batch pos"]:
        """A small change to each prompt, with its new answer. If none is found, a fresh input."""
        prompts = self.prompts_of(toks).clone()
        waiting = torch.arange(len(toks))
        for _ in range(EDIT_TRIES):
            edited = self.format.edited(prompts[waiting], generator)
            is_good = self.accepts(edited) & (edited != prompts[waiting]).any(1)
            prompts[waiting[is_good]] = edited[is_good]
            waiting = waiting[~is_good]
            if not len(waiting):
                return self.with_answers(prompts)
        prompts[waiting] = self.prompts_of(self.draw(len(waiting), generator))
        return self.with_answers(prompts)

    def simplify(self, toks: Int[Tensor, " pos"]) -> Iterator[Int[Tensor, " _"]]:
        simpler = list(self.format.simpler(toks[: len(self.format)]))
        return iter(self.mend(torch.tensor(simpler)) if simpler else ())

    def mend(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "kept whole"]:
        prompts = self.prompts_of(toks)
        return self.with_answers(prompts[self.accepts(prompts)])

    def finish(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch whole"]:
        return self.with_answers(self.prompts_of(toks))

    def pairs(
        self,
        size: int,
        seed: int = 0,
        *,
        change: int | Sequence[int] | None = None,
        position: int | None = None,
    ) -> Pairs:
        """Draw clean and corrupt inputs for patching: one token apart, with different answers.

        Each input is followed by its own answer. If the rules let no single token change, as in a
        permutation, two are swapped.

        >>> import interp
        >>> clean, corrupt = interp.get_task("addition").pairs(8, change=3, position=11)
        >>> (clean.toks != corrupt.toks)[0, :12].nonzero().tolist()  # A carry, or none.
        [[3]]

        Args:
            size: How many pairs.
            seed: The same seed gives the same pairs.
            change: The position of the prompt that differs, or several to choose from.
            position: Where the answers are to differ first, so that up to there the two inputs
                differ in the prompt alone. Default: anywhere.

        Returns:
            Two datasets, `clean` and `corrupt`.
        """
        require_count("size", size)
        both = minimal_pairs(self, size, torch.Generator().manual_seed(seed), change, position)
        return Pairs(*(Dataset(self, self.with_answers(prompts)) for prompts in both))

    # Text, and inputs of the user's

    def encode(self, text: str | NamedInput) -> Int[Tensor, "1 pos"]:
        return super().encode(with_whole_numbers(require_text(text), self.vocab))

    def show_answer(self, answer: Int[Tensor, " answer"]) -> str:
        """The text of some outputs."""
        space = "" if all(len(word) == 1 for word in self.outputs) else " "
        return space.join(self.outputs[output] for output in answer.tolist())

    def check(self, toks: Int[Tensor, "batch pos"]) -> None:
        require_inputs(self, toks.cpu())


def require_prompts(task: Task, tool: str) -> PromptTask:
    """For a tool that lets the model write an answer."""
    if not isinstance(task, PromptTask):
        raise InputError(f"{tool} needs prompts with answers, and {task.name} is no PromptTask.")
    return task
