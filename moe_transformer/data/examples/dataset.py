"""The batches of an `ExampleProblem`."""

import array
import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import is_built_in
from moe_transformer.core.tasks import Image, Modality, Task, Text
from moe_transformer.core.ticker import Ticker
from moe_transformer.data.cache import Cached, Key
from moe_transformer.data.examples import rows as orders
from moe_transformer.data.examples.sources import Example, Source
from moe_transformer.data.packing import Piece, Rows, is_masked
from moe_transformer.data.problem import Batch, Counts, DataConfig, Dataset
from moe_transformer.data.provenance import digest
from moe_transformer.data.text.corpus import SAMPLE_BYTES, cut
from moe_transformer.data.text.stream import shuffled
from moe_transformer.data.tokenizers.tokenizer import ByteTokenizer, Tokenizer, cache_key
from moe_transformer.data.vocabulary import learn

if TYPE_CHECKING:
    from moe_transformer.data.examples.problem import ExampleProblem

_log = logging.getLogger(__name__)

# These decide the data order, so they must not change.
_SURVEY_EXAMPLES, _SURVEY_ROWS = 2**15, 256
_MOST_EXAMPLES, _MOST_SIZE = 2**20, 2**28  # Of a set that is packed whole: characters or pixels.

Encoded = tuple[np.ndarray, np.ndarray]


class _Survey(NamedTuple):
    """What a sample of the training examples shows."""

    density: orders.Density
    mean_size: float
    ids_digest: str


class ExampleDataset(Dataset):
    def __init__(
        self,
        problem: "ExampleProblem",
        sources: dict[str, Source],
        task: Task,
        tokenizer: Tokenizer | None,
    ) -> None:
        self._problem, self._sources, self._task = problem, sources, task
        self.name, self.splits, self.tasks = problem.name, tuple(sources), (task,)
        self.metrics = problem.metrics
        self._order = functools.cache(self._choose_order)
        self.counts = functools.cache(self.counts)  # type: ignore[method-assign]
        if tokenizer is None and Text() not in (task.inputs, task.targets):
            tokenizer = ByteTokenizer()
        self.tokenizer = tokenizer or learn(problem.config[DataConfig], self)

    def fingerprint(self) -> dict[str, str]:
        return {split: source.fingerprint() for split, source in self._sources.items()}

    def sample(self) -> Iterator[str]:
        for _, example, _ in self._sampled():
            for value, modality in zip(example, self._modalities, strict=True):
                yield from cut([value]) if modality == Text() else ()

    def train_batch(self, examples: range, seq_len: int, seed: int) -> Batch:
        return self._rows(seq_len).collate(self._order(seq_len).rows(examples, seed))

    def epochs(self, examples: int, seq_len: int) -> float:
        return self._order(seq_len).epochs(examples)

    def eval_batches(self, split: str, batch_size: int, seq_len: int) -> Iterator[Batch]:
        self.require_split(split)
        layout = self._rows(seq_len)
        pieces = (p for _, _, pieces in self._in_order(split, layout) for p in pieces)
        rows = (
            row for some in _chunks(pieces, orders.PACKED_TOGETHER) for row in layout.pack(some)
        )
        padded = (some + [[]] * (batch_size - len(some)) for some in _chunks(rows, batch_size))
        return map(layout.collate, padded)

    def pairs(self, split: str, seq_len: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return ((x, y) for x, y, pieces in self._in_order(split, self._rows(seq_len)) if pieces)

    def references(self, split: str, seq_len: int) -> Iterator[str]:
        for index, (_, targets, pieces) in enumerate(self._in_order(split, self._rows(seq_len))):
            text = self._source(split)[index][1] if self._task.targets == Text() else ""
            is_changed = text and (self._varies or is_masked(targets))
            if is_changed and not np.array_equal(self.tokenizer.encode(text), targets):
                text = self.tokenizer.decode(targets[targets >= 0])
            if pieces:
                yield text

    def counts(self, split: str, seq_len: int) -> Counts:
        kept = size = words = 0
        for text in self.references(split, seq_len):
            kept += 1
            if self._task.targets == Text():
                size += len(text.encode())
                words += len(text.split()) + text.removesuffix("\n").count("\n") + 1
        return Counts(size, words, overlong=len(self._source(split)) - kept)

    @property
    def _modalities(self) -> tuple[Modality | None, Modality]:
        return self._task.inputs, self._task.targets

    @property
    def _varies(self) -> bool:
        """Whether the problem has a `rearrange` of its own."""
        return getattr(self._problem.rearrange, "__qualname__", "") != "ExampleProblem.rearrange"

    def _source(self, split: str) -> Source:
        self.require_split(split)
        return self._sources[split]

    def _rows(self, seq_len: int) -> Rows:
        end_id, start_ids = self.tokenizer.end_id, self.tokenizer.start_ids
        return Rows(self._problem.config, self._task, end_id, seq_len, start_ids)

    def _where(self, split: str, index: int) -> str:
        return f"example {index + 1:,} of the {split} split of {self.name}"

    def _encoded(self, split: str, index: int) -> Encoded:
        sides = zip(self._source(split)[index], self._modalities, strict=True)
        where = self._where(split, index)
        inputs, targets = (self._problem._encode(*side, self.tokenizer, where) for side in sides)
        return inputs, targets

    def _laid_out(
        self, split: str, index: int, seed: int, layout: Rows, encoded: Encoded | None = None
    ) -> tuple[np.ndarray, np.ndarray, list[Piece]]:
        arrays = encoded or self._encoded(split, index)
        inputs, targets = self._problem.rearrange(*arrays, seed % 2**32)
        return inputs, targets, layout.pieces(inputs, targets, self._where(split, index))

    def _in_order(self, split: str, layout: Rows) -> Iterator[tuple[Any, Any, list[Piece]]]:
        return (self._laid_out(split, i, i, layout) for i in range(len(self._source(split))))

    def _sampled(self) -> Iterator[tuple[int, Example, int]]:
        """Training examples in a fixed random order, with their sizes: enough to judge all by."""
        source, total = self._source("train"), 0
        for index in shuffled(range(min(len(source), _SURVEY_EXAMPLES)), len(source), 0).tolist():
            example = source[index]
            size = sum(len(v) if isinstance(v, str) else np.size(v) for v in example)
            yield index, example, size
            if (total := total + size) > SAMPLE_BYTES:
                return

    def _choose_order(self, seq_len: int) -> orders.Order:
        layout, count, config = (
            self._rows(seq_len),
            len(self._source("train")),
            self._problem.config,
        )

        def examples(
            key: Key = None, encoded: Callable[[int], Encoded | None] = lambda _: None
        ) -> orders.Examples:
            def pieces(index: int, seed: int) -> list[Piece]:
                return self._laid_out("train", index, seed, layout, encoded(index))[2]

            shape = seq_len, layout.wiring, layout.input_length, layout.length
            is_kept = key is not None and self._is_ours("rearrange")
            return orders.Examples(count, pieces, layout, (key, shape) if is_kept else None)

        if Text() not in self._modalities and layout.input_length <= 1:
            return orders.OnePerRow(examples())
        survey = self._survey(layout, seq_len)
        if count > _MOST_EXAMPLES or count * survey.mean_size > _MOST_SIZE:
            key = self._ids_key(survey, may_read_all=False)
            return orders.Lanes(examples(key), survey.density, config.train.batch_size)
        key = self._ids_key(survey, may_read_all=True)
        has_images = any(isinstance(modality, Image) for modality in self._modalities)
        return orders.PackedOnce(
            examples(key) if has_images else examples(key, self._stored(key)), self._varies
        )

    def _is_ours(self, hook: str) -> bool:
        """Whether the problem's method of this name, if it has one, runs no plug-in's code."""
        method = getattr(self._problem, hook, None)
        if method is None or (hook == "rearrange" and not self._varies):
            return True
        return is_built_in(method) and is_built_in(type(self._problem))

    def _ids_key(self, survey: _Survey, may_read_all: bool) -> Key:
        """Returns what the training examples' ids follow from, unless a plug-in makes them."""
        if not (self._is_ours("tokenize") and is_built_in(type(self.tokenizer))):
            return None
        problem, source = self._problem, self._source("train")
        content: object = None
        if not source._is_hashed_whole:
            content = problem._data_key()
            if content is None and may_read_all:
                content = digest(side for index in range(len(source)) for side in source[index])
        reading = type(problem).__name__, problem.reading_settings(), self._modalities
        return cache_key(self.tokenizer, source.fingerprint(), content, reading, survey.ids_digest)

    def _stored(self, key: Key) -> Callable[[int], Encoded]:
        """The training examples' ids, cached: all of them, and then where each side starts."""
        count = len(self._source("train"))

        def build() -> Iterator[bytes]:
            edges, ticker = array.array("q", [0]), Ticker(f"tokenising {self.name}")
            for index in range(count):
                for ids in self._encoded("train", index):
                    edges.append(edges[-1] + len(ids))
                    yield np.asarray(ids, np.int32).tobytes()
                ticker.tick(index, "examples", index / count)
            yield edges.tobytes()

        stored = Cached("ids", key, build, np.int32)

        def read(index: int) -> Encoded:
            at = len(stored) - 2 * (2 * (count - index) + 1)
            start, middle, stop = np.frombuffer(stored[at : at + 6].tobytes(), np.int64).tolist()
            ids = stored[start:stop].copy()  # A problem may rearrange them in place.
            return ids[: middle - start], ids[middle - start :]

        return read

    def _survey(self, layout: Rows, seq_len: int) -> _Survey:
        sizes = {index: size for index, _, size in self._sampled()}
        encoded = {index: self._encoded("train", index) for index in sizes}
        ids_digest = digest(itertools.chain(*encoded.values()))
        sample = [self._laid_out("train", i, i, layout, ids)[2] for i, ids in encoded.items()]
        if overlong := sample.count([]):
            sampled = "sampled " * (len(sample) < len(self._source("train")))
            message = (
                f"{overlong:,} of {len(sample):,} {sampled}training examples of {self.name} are "
                f"longer than train.seq_len={seq_len}"
            )
            if overlong == len(sample):
                raise UserError(f"{message}. Raise it.")
            _log.warning("%s, and are left out.", message)
        some = sample[: orders.PACKED_TOGETHER]
        rows_each = max(len(layout.pack([*itertools.chain(*some)])), 1) / len(some)
        examples = max(round(_SURVEY_ROWS / rows_each), 1)
        density = orders.Density(examples, round(examples * rows_each))
        return _Survey(density, sum(sizes.values()) / len(sizes), ids_digest)


def _chunks(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    return iter(lambda: list(itertools.islice(items, size)), [])
