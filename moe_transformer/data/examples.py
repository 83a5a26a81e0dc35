"""Problems made of inputs and targets. They are tokenised as they are used, never all at once."""

import abc
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from moe_transformer.data.corpus import SAMPLE_BYTES, cut
from moe_transformer.data.packing import shuffled
from moe_transformer.data.problem import Batch, Counts, DataConfig, Dataset, Problem
from moe_transformer.data.rows import Piece, Row, Rows, encode
from moe_transformer.data.sources import Example, Share, Source, Spooled, require_valid
from moe_transformer.data.tokenizer import ByteTokenizer, Tokenizer
from moe_transformer.data.vocabulary import learn
from moe_transformer.errors import UserError
from moe_transformer.tasks import Image, Label, Modality, Task, Text

_log = logging.getLogger(__name__)

_WINDOW_ROWS = 256
"""About how many rows are packed at a time. It decides the data order, so it must not change."""
_SURVEY_EXAMPLES = 2**15


class ExampleProblem(Problem):
    """A problem that gives only its examples. Shuffling, tokenising and packing are done for it."""

    inputs: Modality | None = Text()
    targets: Modality = Text()

    def splits(self) -> Sequence[str]:
        """Without a validation split, a fixed tenth of the training split is held out."""
        return ("train",)

    @abc.abstractmethod
    def examples(self, split: str) -> Iterable[Example] | Source:
        """The same `(input, target)` pairs at every call. A `Source` is read in place."""

    def rearrange(
        self, inputs: np.ndarray, targets: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Changes an example once it is encoded. In training, `seed` is new at each visit."""
        return inputs, targets

    def tasks(self) -> tuple[Task, ...]:
        if not (isinstance(self.inputs, Modality | None) and isinstance(self.targets, Modality)):
            raise UserError(
                f"the inputs and targets of {type(self).__name__} must each be Text(), Label() or "
                "Image(), with the brackets. Inputs may also be None."
            )
        return (Task(self._completed(self.inputs, 0), self._completed(self.targets, 1)),)

    def prepare(
        self, tokenizer: Tokenizer | None = None, tasks: Sequence[Task] | None = None
    ) -> Dataset:
        sources = dict(self._sources)
        if "train" in sources and "validation" not in sources:
            whole = sources["train"]
            if (count := len(whole)) < 2:
                raise UserError(f"{self.name} has one example, too few to hold any out.")
            _log.info("A fixed 10%% of the examples in %s are the validation split.", self.name)
            sources["train"] = Share(whole, range(count * 9 // 10))
            sources["validation"] = Share(whole, range(count * 9 // 10, count))
        return _Examples(self, sources, self.fitting(tasks)[0], tokenizer)

    @functools.cached_property
    def _sources(self) -> dict[str, Source]:
        sources = {}
        for split in self.checked_splits(self.splits()):
            name, source = f"the {split} split of {self.name}", self.examples(split)
            if not isinstance(source, Source):
                again: Any = functools.partial(self.examples, split)
                source = Spooled(name, again, (self.inputs, self.targets))
            if not len(source):
                raise UserError(f"{name} is empty. It needs at least one example.")
            sources[split] = source
        return sources

    def _completed(self, modality: Any, side: int) -> Any:
        if modality not in (Label(), Image()):
            return modality
        summaries = [s.summary for s in self._sources.values() if isinstance(s, Spooled)]
        if len(summaries) < len(self._sources):
            raise UserError(f"{self.name} gives a Source, so it must fill in its {modality}.")
        if modality == Image():
            return Image(summaries[0].shapes[side])
        return Label(tuple(sorted(set().union(*(s.names[side] for s in summaries)))))


class _Window(NamedTuple):
    """So many examples of the shuffled stream give so many rows, whatever their lengths."""

    examples: int
    rows: int


class _Examples(Dataset):
    def __init__(
        self,
        problem: ExampleProblem,
        sources: dict[str, Source],
        task: Task,
        tokenizer: Tokenizer | None,
    ) -> None:
        self._problem, self._sources, self._task = problem, sources, task
        self.name, self.splits, self.tasks = problem.name, tuple(sources), (task,)
        self.metrics = problem.metrics
        self._window = functools.cache(self._survey)
        self._packed = functools.lru_cache(4)(self._pack_window)
        self.counts = functools.cache(self.counts)  # type: ignore[method-assign]
        if tokenizer is None and Text() not in (task.inputs, task.targets):
            tokenizer = ByteTokenizer()
        self.tokenizer = tokenizer or learn(problem.config[DataConfig], self)

    def fingerprint(self) -> dict[str, str]:
        return {split: source.fingerprint() for split, source in self._sources.items()}

    def sample(self) -> Iterator[str]:
        for _, example in self._sampled():
            for value, modality in zip(example, self._modalities, strict=True):
                yield from cut([value]) if modality == Text() else ()

    def train_batch(self, examples: range, seq_len: int, seed: int) -> Batch:
        places = (divmod(row, self._window(seq_len).rows) for row in examples)
        rows = [self._packed(window, seq_len, seed)[slot] for window, slot in places]
        return self._rows(seq_len).collate(rows)

    def epochs(self, examples: int, seq_len: int) -> float:
        window = self._window(seq_len)
        return examples * window.examples / window.rows / len(self._source("train"))

    def eval_batches(self, split: str, batch_size: int, seq_len: int) -> Iterator[Batch]:
        self.require_split(split)
        layout = self._rows(seq_len)
        pieces = (p for _, _, pieces in self._in_order(split, layout) for p in pieces)
        rows = (row for some in _chunks(pieces, 8 * _WINDOW_ROWS) for row in layout.pack(some))
        padded = (some + [[]] * (batch_size - len(some)) for some in _chunks(rows, batch_size))
        return map(layout.collate, padded)

    def pairs(self, split: str, seq_len: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return ((x, y) for x, y, pieces in self._in_order(split, self._rows(seq_len)) if pieces)

    def references(self, split: str, seq_len: int) -> Iterator[str]:
        for index, (_, targets, pieces) in enumerate(self._in_order(split, self._rows(seq_len))):
            text = self._source(split)[index][1] if self._task.targets == Text() else ""
            is_rearranged = text and not np.array_equal(self.tokenizer.encode(text), targets)
            if pieces:
                yield self.tokenizer.decode(targets) if is_rearranged else text

    def counts(self, split: str, seq_len: int) -> Counts:
        kept = size = words = 0
        # Release 1 counted what the tokenizer gave back, and its runs' curves go on in that unit.
        is_old = self._problem.config[DataConfig].legacy_reading and self._task.targets == Text()
        for text in (super().references if is_old else self.references)(split, seq_len):
            kept += 1
            if self._task.targets == Text():
                size += len(text.encode())
                words += len(text.split()) + text.removesuffix("\n").count("\n") + 1
        return Counts(size, words, overlong=len(self._source(split)) - kept)

    @property
    def _modalities(self) -> tuple[Modality | None, Modality]:
        return self._task.inputs, self._task.targets

    def _source(self, split: str) -> Source:
        self.require_split(split)
        return self._sources[split]

    def _rows(self, seq_len: int) -> Rows:
        end_id, start_ids = self.tokenizer.end_id, self.tokenizer.start_ids
        return Rows(self._problem.config, self._task, end_id, seq_len, start_ids)

    def _encoded(
        self, split: str, index: int, seed: int, layout: Rows
    ) -> tuple[np.ndarray, np.ndarray, list[Piece]]:
        where, arrays = f"example {index + 1:,} of the {split} split of {self.name}", []
        for value, modality in zip(self._source(split)[index], self._modalities, strict=True):
            require_valid(value, modality, where)
            arrays.append(encode(value, modality, self.tokenizer, where))
        inputs, targets = self._problem.rearrange(arrays[0], arrays[1], seed % 2**32)
        return inputs, targets, layout.pieces(inputs, targets, where)

    def _in_order(self, split: str, layout: Rows) -> Iterator[tuple[Any, Any, list[Piece]]]:
        return (self._encoded(split, i, i, layout) for i in range(len(self._source(split))))

    def _sampled(self) -> Iterator[tuple[int, Example]]:
        """Training examples in a fixed random order, until they are enough to judge all by."""
        source, size = self._source("train"), 0
        for index in shuffled(range(min(len(source), _SURVEY_EXAMPLES)), len(source), 0).tolist():
            yield index, (example := source[index])
            size += sum(len(v) if isinstance(v, str) else np.size(v) for v in example)
            if size > SAMPLE_BYTES:
                return

    def _survey(self, seq_len: int) -> _Window:
        layout = self._rows(seq_len)
        sample = [self._encoded("train", i, i, layout)[2] for i, _ in self._sampled()]
        if overlong := sample.count([]):
            sampled = "sampled " * (len(sample) < len(self._source("train")))
            message = (
                f"{overlong:,} of {len(sample):,} {sampled}training examples of {self.name} are "
                f"longer than train.seq_len={seq_len}"
            )
            if overlong == len(sample):
                raise UserError(f"{message}. Raise it.")
            _log.warning("%s, and are left out.", message)
        some = sample[: 8 * _WINDOW_ROWS]
        rows_each = max(len(layout.pack([*itertools.chain(*some)])), 1) / len(some)
        examples = max(round(_WINDOW_ROWS / rows_each), 1)
        return _Window(examples, round(examples * rows_each))

    def _pack_window(self, number: int, seq_len: int, seed: int) -> Sequence[Row]:
        """If the examples fill a few rows too many or too few, random ones are left or repeated."""
        window, layout = self._window(seq_len), self._rows(seq_len)
        places = range(number * window.examples, (number + 1) * window.examples)
        visits = zip(
            shuffled(places, len(self._source("train")), seed).tolist(), places, strict=True
        )
        pieces = [p for i, n in visits for p in self._encoded("train", i, n + seed, layout)[2]]
        rows = layout.pack(pieces) or [[]]
        return [rows[i] for i in shuffled(range(window.rows), len(rows), seed + number + 1)]


def _chunks(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    return iter(lambda: list(itertools.islice(items, size)), [])
