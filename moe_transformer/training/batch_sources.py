"""What the training loop takes its batches from."""

from collections.abc import Mapping
from typing import Any, ClassVar

from moe_transformer.core.batch import Batch
from moe_transformer.core.config import Experiment
from moe_transformer.data import Dataset
from moe_transformer.runs import Run


class BatchSource:
    """Rows are numbered through the run: each step has the next `train.batch_size` of them, or
    more under `train.batch_ramp`. The loop may ask for a row twice, as when it resumes."""

    reads_model: ClassVar[bool] = False
    """Whether a batch depends on the weights, as rollouts do. It is then never made ahead, and
    every process of a cluster is asked for all of a step's rows."""

    def batch(self, rows: range, run: Run | None) -> Batch:
        """Returns NumPy arrays with these rows. Any further field reaches the objective.

        With `reads_model`, `run` has the weights before this step, until the call returns.
        """
        raise NotImplementedError

    def metrics(self, rows: range) -> dict[str, float]:
        """Returns further keys for the row of metrics.jsonl of the step that had these rows."""
        return {}

    def samples(self) -> list[dict[str, Any]]:
        """Returns a few rows of a table about the latest batch, which wandb shows."""
        return []

    def state(self, step: int) -> Mapping[str, Any]:
        """With `reads_model`, returns what the batches after `step` need and cannot make again.

        That is nested dicts of arrays and numbers, which go into the checkpoint.
        """
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Takes that back when the run resumes."""

    def _by_source(self, rows: range) -> Mapping[str, Mapping[str, float]]:
        """For a blend, returns the figures of each of its sources."""
        return {}


class DatasetBatches(BatchSource):
    """A problem's training split, in the order that follows from the seed."""

    def __init__(self, config: Experiment, dataset: Dataset) -> None:
        self._dataset, self._seq_len, self._seed = dataset, config.train.seq_len, config.train.seed

    def batch(self, rows: range, run: Run | None) -> Batch:
        return self._dataset.train_batch(rows, self._seq_len, self._seed)

    def metrics(self, rows: range) -> dict[str, float]:
        return {"epochs": self._dataset.epochs(rows.stop, self._seq_len)}

    def _by_source(self, rows: range) -> Mapping[str, Mapping[str, float]]:
        return self._dataset.source_metrics(rows, self._seq_len)
