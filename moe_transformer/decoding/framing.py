"""Turns a user's values into one of a run's tasks' batches, and its ids back into values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from moe_transformer.core import sharding
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.tasks import Image, Label, Modality, Task
from moe_transformer.data.examples.encoding import encode
from moe_transformer.data.examples.sources import require_valid
from moe_transformer.data.packing import Piece, Rows
from moe_transformer.models import Batch
from moe_transformer.runs import Run

OnError = Callable[[UserError], None] | None


def attempt(on_error: OnError, make: Callable[..., Piece | None], *arguments: Any) -> Piece | None:
    """`make(*arguments)`. Its mistake goes to `on_error`, if there is one, and gives no piece."""
    try:
        return make(*arguments)
    except UserError as error:
        if not on_error:
            raise
        on_error(error)
        return None


def choose_task(run: Run, name: str | None) -> Task:
    tasks = {task.name: task for task in run.model.tasks}
    if name is None and len(tasks) > 1:
        raise UserError(f"this run has several tasks. Choose one by --task: {', '.join(tasks)}.")
    if name is not None and name not in tasks:
        raise UserError(f"this run has no task {name}. {suggest(name, tasks)}")
    return tasks[name or next(iter(tasks))]


def language_task(run: Run) -> Task:
    for task in run.model.tasks:
        if task.kinds == "nothing to text" and run.model.causal:
            return task
    raise UserError(f"this needs a language model, and {run.directory} is {task.kinds}.")


class Frame:
    def __init__(self, run: Run, task: Task, length: int | None = None) -> None:
        self.run, self.task = run, task
        end_id, start_ids = run.tokenizer.end_id, run.tokenizer.start_ids
        self.rows = Rows(run.config, task, end_id, length or run.config.train.seq_len, start_ids)
        self.stop_ids = (-1,) if isinstance(task.targets, Image) else tuple(run.tokenizer.stop_ids)

    def ids(self, value: Any, modality: Modality | None, where: str) -> np.ndarray:
        if isinstance(value, UserError):  # The command line could not read it.
            raise UserError(f"{where}: {value}")
        require_valid(value, modality, where)
        return encode(value, modality, self.run.tokenizer, where)

    def value(self, ids: Sequence[int]) -> Any:
        """The target that these ids spell."""
        targets = self.task.targets
        if isinstance(targets, Label):
            return targets.names[ids[0]]
        if isinstance(targets, Image):
            return np.array(ids, np.uint8)[self.rows.order.argsort()].reshape(targets.shape)
        return self.run.tokenizer.decode(ids)

    def input_value(self, ids: np.ndarray) -> Any:
        """The input that `ids` made these of."""
        inputs = self.task.inputs
        if isinstance(inputs, Label):
            return inputs.names[ids[0]]
        if isinstance(inputs, Image):
            return ids[0]
        return inputs and self.run.tokenizer.decode(ids)

    def fitted(self, piece: Piece, where: str) -> Piece:
        if not self.rows.fits(piece):
            sides = (piece.inputs, self.rows.input_length), (piece.tokens, self.rows.length)
            needed = max(len(ids) for ids, room in sides if len(ids) > room)
            raise UserError(
                f"{where} takes {needed:,} tokens, and train.seq_len is "
                f"{self.run.config.train.seq_len:,}. Shorten it, or --set train.seq_len to that"
                + (", plus room for the answer." if self.rows.wiring == "prepend" else ".")
            )
        return piece

    def batch(self, pieces: Sequence[Piece | None], length: int | None = None) -> Batch:
        """A row for each piece, and empty ones up to a number that divides over the mesh."""
        spare = -len(pieces) % sharding.shards("batch", self.run.mesh)
        rows = [[piece] if piece else [] for piece in (*pieces, *[None] * spare)]
        return {**self.rows.collate(rows, length), "task": self.task}
