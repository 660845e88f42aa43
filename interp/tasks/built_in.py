"""What the built-in tasks with prompts have in common: settings that a checkpoint can record."""

from typing import Any

from interp.tasks.inputs import Inputs
from interp.tasks.prompts import PromptTask
from interp.tasks.splits import ListedSplit


class BuiltInPromptTask(PromptTask):
    """Takes the arguments of the split, and keeps the task's `own` for `settings`."""

    def __init__(
        self, train_share: float, split_seed: int, train_prompts: Inputs | None, **own: int
    ) -> None:
        self.train_share = train_share
        self.split_seed = split_seed
        self.train_prompts = train_prompts
        self._own = {name: int(value) for name, value in own.items()}

    def settings(self) -> dict[str, Any]:
        split: dict[str, Any] = {"train_share": self.train_share, "split_seed": self.split_seed}
        if isinstance(self.split, ListedSplit):
            split = {"train_prompts": self.split.prompts.tolist()}
        return {"name": self.name, **self._own, **split}
