"""What a model knows about its origin, and which task it is to be read by."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from interp.errors import InputError
from interp.models.pair.model import PairModel
from interp.models.records import Record as Record
from interp.models.records import record_of as record_of
from interp.models.transformer.versions import Model, is_transformer
from interp.tasks import get_task
from interp.tasks.base import Task
from interp.tasks.search.task import SearchTask


def require_model(model: Model) -> None:
    if not (isinstance(model, PairModel) or is_transformer(model)):
        raise InputError(
            "Expected a HookedTransformer, a TransformerBridge or a pair model, got "
            f"{type(model).__name__}. interp.load_model turns a name or a path into one."
        )


def task_for(model: Model, task: Task | str | None) -> Task:
    """The task given, or else the model's own, once it is known to fit the model."""
    require_model(model)
    task = get_task(task) if isinstance(task, str) else task or record_of(model).task
    if task is None and isinstance(model, PairModel):
        task = SearchTask(model.cfg.vertices or 49)
    if not isinstance(task, Task):
        raise InputError(f"This model records no task, so pass one; got {task!r}.")
    if isinstance(model, PairModel):
        if not isinstance(task, SearchTask):
            raise InputError(f"A pair model answers search questions, not {task.name}.")
        if model.cfg.vertices not in (None, task.vertices):
            raise InputError(f"The model reads size {model.cfg.vertices}, not {task.vertices}.")
        return task
    has = len(model.embed.W_E), model.unembed.W_U.shape[1], model.cfg.n_ctx
    if has[:2] != (len(task.vocab), len(task.outputs)) or has[2] < task.seq_len:
        raise InputError(
            f"The model and the task do not match: {task.name} has {len(task.vocab)} tokens, "
            f"{len(task.outputs)} outputs and {task.seq_len} positions, and the model has "
            f"{has[0]}, {has[1]} and {has[2]}."
        )
    return task


@contextmanager
def on_task(model: Model, task: Task | str | None) -> Iterator[Task | None]:
    """For the length of a block, the model reads and shows tokens as a given task does."""
    require_model(model)
    own = record_of(model)
    if task is None and not isinstance(model, PairModel):
        yield own.task
        return
    had_record = "interp_record" in vars(model)
    model.interp_record = replace(own, task=task_for(model, task))
    try:
        yield model.interp_record.task
    finally:
        model.interp_record = own
        if not had_record:
            del model.interp_record
