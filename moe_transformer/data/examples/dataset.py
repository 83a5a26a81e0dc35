"""The batches of an `ExampleProblem`."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from moe_transformer.core.batch import Batch
from moe_transformer.core.errors import UserError
from moe_transformer.core.progress import progress
from moe_transformer.core.registry import is_built_in
from moe_transformer.core.tasks import Image, Text
from moe_transformer.data.cache import CachedShard
from moe_transformer.data.examples.encoding import Encoder
from moe_transformer.data.examples.rows import (
    PACKED_TOGETHER,
    Density,
    Lanes,
    OnePerRow,
    PackedOnce,
    TrainingExamples,
)
from moe_transformer.data.order import Order, shuffled
from moe_transformer.data.packing import MASK, Example, Piece, Rows
from moe_transformer.data.problem import Counts, DataConfig, Dataset, Problem
from moe_transformer.data.provenance import Key, digest
from moe_transformer.data.source import Pair, Source
from moe_transformer.data.text.corpus import SAMPLE_BYTES, cut
from moe_transformer.data.tokenizers.tokenizer import ByteTokenizer, Tokenizer, cache_key
from moe_transformer.data.vocabulary import learn

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

# These decide the data order, so they must not change.
_SURVEY_EXAMPLES, _SURVEY_ROWS = 2**15, 256
_MOST_EXAMPLES, _MOST_SIZE = 2**20, 2**28  # Of a set that is packed whole: characters or pixels.


class _Survey(NamedTuple):
    """What a sample of the training examples shows."""

    density: Density
    mean_size: float
    ids_digest: str


class ExampleDataset(Dataset):
    def __init__(
        self,
        problem: Problem,
        sources: dict[str, Source],
        encoder: Encoder,
        tokenizer: Tokenizer | None,
    ) -> None:
        self._problem, self._sources, self._encoder = problem, sources, encoder
        self._task = encoder.task
        self._modalities = self._task.inputs, self._task.targets
        self.name, self.splits, self.tasks = problem.name, tuple(sources), (self._task,)
        self.metrics, self.fields, self.objective = (
            problem.metrics,
            encoder.fields,
            problem.objective,
        )
        self._order = functools.cache(self._choose_order)
        self.counts = functools.cache(self.counts)  # type: ignore[method-assign]
        if tokenizer is None and Text() not in self._modalities:
            tokenizer = ByteTokenizer()
        self.tokenizer = tokenizer or learn(problem.config[DataConfig], self)

    def source(self, split: str) -> Source:
        self.require_split(split)
        return self._sources[split]

    def fingerprint(self) -> dict[str, str]:
        return {split: source.fingerprint() for split, source in self._sources.items()}

    def sample(self) -> Iterator[str]:
        for _, pair, _ in self._sampled():
            for value, modality in zip(pair, self._modalities, strict=True):
                if modality == Text():
                    yield from cut([value])

    def train_batch(self, examples: range, seq_len: int, seed: int) -> Batch:
        return self._layout(seq_len).collate(self._order(seq_len).rows(examples, seed))

    def epochs(self, examples: int, seq_len: int) -> float:
        return self._order(seq_len).epochs(examples)

    def eval_batches(self, split: str, batch_size: int, seq_len: int) -> Iterator[Batch]:
        self.require_split(split)
        layout, flatten = self._layout(seq_len), itertools.chain.from_iterable
        pieces = flatten(pieces for _, _, pieces in self._evaluated(split, seq_len))
        rows = flatten(map(layout.pack, _batched(pieces, PACKED_TOGETHER)))
        padded = (batch + [[]] * (batch_size - len(batch)) for batch in _batched(rows, batch_size))
        return map(layout.collate, padded)

    def pairs(self, split: str, seq_len: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for _, example, _ in self._evaluated(split, seq_len):
            yield example.inputs, example.targets

    def references(self, split: str, seq_len: int) -> Iterator[str]:
        for index, example, _ in self._evaluated(split, seq_len):
            text = self.source(split)[index][1] if self._task.targets == Text() else ""
            if text and example.fields:
                text = self.tokenizer.decode(example.targets[example.fields[MASK]])
            elif text and self._encoder.rearrange:
                is_same = np.array_equal(self.tokenizer.encode(text), example.targets)
                text = text if is_same else self.tokenizer.decode(example.targets)
            yield text

    def counts(self, split: str, seq_len: int) -> Counts:
        kept = size = words = 0
        for text in self.references(split, seq_len):
            kept += 1
            if self._task.targets == Text():
                size += len(text.encode())
                words += len(text.split()) + text.removesuffix("\n").count("\n") + 1
        return Counts(size, words, overlong=len(self.source(split)) - kept)

    def _layout(self, seq_len: int) -> Rows:
        end_id, start_ids = self.tokenizer.end_id, self.tokenizer.start_ids
        return Rows(self._problem.config, self._task, end_id, seq_len, start_ids, self.fields)

    def _where(self, split: str, index: int) -> str:
        return f"example {index + 1:,} of the {split} split of {self.name}"

    def _encoded(self, split: str, index: int) -> Example:
        pair = self.source(split)[index]
        return self._encoder.encoded(pair, self.tokenizer, self._where(split, index))

    def _training_pieces(
        self, example: Example, index: int, seed: int, layout: Rows
    ) -> list[Piece]:
        where = self._where("train", index)
        return layout.pieces(self._encoder.rearranged(example, seed, where), where)

    def _evaluated(self, split: str, seq_len: int) -> Iterator[tuple[int, Example, list[Piece]]]:
        """Yields the examples that fit a row in order, each with its index and its pieces."""
        layout = self._layout(seq_len)
        for index in range(len(self.source(split))):
            where = self._where(split, index)
            example = self._encoder.rearranged(self._encoded(split, index), index, where)
            if pieces := layout.pieces(example, where):
                yield index, example, pieces

    def _sampled(self) -> Iterator[tuple[int, Pair, int]]:
        """Yields enough training examples to judge all by, each between its index and its size."""
        source, total = self.source("train"), 0
        for index in shuffled(range(min(len(source), _SURVEY_EXAMPLES)), len(source), 0).tolist():
            pair = source[index]
            size = sum(len(value) if isinstance(value, str) else np.size(value) for value in pair)
            yield index, pair, size
            if (total := total + size) > SAMPLE_BYTES:
                return

    def _choose_order(self, seq_len: int) -> Order:
        layout, count = self._layout(seq_len), len(self.source("train"))
        encode_now = functools.partial(self._encoded, "train")

        def examples(encoded: Callable[[int], Example], ids_key: Key) -> TrainingExamples:
            def pieces(index: int, seed: int) -> list[Piece]:
                return self._training_pieces(encoded(index), index, seed, layout)

            shape = seq_len, layout.wiring, layout.input_length, layout.length
            is_kept = ids_key is not None and self._is_built_in(self._encoder.rearrange)
            return TrainingExamples(count, pieces, layout, (ids_key, shape) if is_kept else None)

        if Text() not in self._modalities and layout.input_length <= 1:
            return OnePerRow(examples(encode_now, None))
        survey = self._survey(layout, seq_len)
        if count > _MOST_EXAMPLES or count * survey.mean_size > _MOST_SIZE:
            key = self._ids_key(survey, may_read_all=False)
            batch_size = self._problem.config.train.batch_size
            return Lanes(examples(encode_now, key), survey.density, batch_size)
        key = self._ids_key(survey, may_read_all=True)
        has_images = any(isinstance(modality, Image) for modality in self._modalities)
        encoded = encode_now if has_images else self._cached_examples(key)
        return PackedOnce(examples(encoded, key), varies=bool(self._encoder.rearrange))

    def _is_built_in(self, hook: Callable[..., object] | None) -> bool:
        """Whether a hook, if the problem has it, runs no plug-in's code."""
        return hook is None or (is_built_in(hook) and is_built_in(type(self._problem)))

    def _ids_key(self, survey: _Survey, may_read_all: bool) -> Key:
        """Returns what the training examples' ids follow from, unless a plug-in makes them."""
        if not (self._is_built_in(self._encoder.tokenize) and is_built_in(type(self.tokenizer))):
            return None
        problem, source = self._problem, self.source("train")
        content: object = None
        if not source._is_hashed_whole:
            content = problem._data_key()
            if content is None and may_read_all:
                content = digest(side for index in range(len(source)) for side in source[index])
        reading = type(problem).__name__, problem.reading_settings(), self._modalities
        return cache_key(self.tokenizer, source.fingerprint(), content, reading, survey.ids_digest)

    def _cached_examples(self, key: Key) -> Callable[[int], Example]:
        """Encodes the training split into the cache, and returns what reads an example back."""
        fields = self._encoder.example_fields
        dtypes = [np.dtype(np.int32)] * 3 + [*fields.values()]

        def build() -> Iterator[np.ndarray]:
            indices = range(len(self.source("train")))
            for index in progress(f"tokenising {self.name}", "examples", indices):
                arrays = _arrays(self._encoded("train", index))
                for array, dtype in zip(arrays, dtypes, strict=True):
                    yield np.ascontiguousarray(array, dtype).view(np.uint8)

        shard = CachedShard("ids", key, build)

        def read(index: int) -> Example:
            records = shard.records(index * len(dtypes), len(dtypes))
            inputs, targets, starts, *values = map(np.frombuffer, records, dtypes)
            return Example(inputs, targets, dict(zip(fields, values, strict=True)), starts)

        return read

    def _survey(self, layout: Rows, seq_len: int) -> _Survey:
        sizes = {index: size for index, _, size in self._sampled()}
        arrays: list[np.ndarray] = []
        sample: list[list[Piece]] = []
        for index in sizes:
            example = self._encoded("train", index)
            arrays += _arrays(example)
            sample.append(self._training_pieces(example, index, index, layout))
        self._report_overlong(sample, seq_len)
        packed = sample[:PACKED_TOGETHER]
        rows_each = max(len(layout.pack([*itertools.chain(*packed)])), 1) / len(packed)
        examples = max(round(_SURVEY_ROWS / rows_each), 1)
        density = Density(examples, round(examples * rows_each))
        return _Survey(density, sum(sizes.values()) / len(sizes), digest(arrays))

    def _report_overlong(self, sample: list[list[Piece]], seq_len: int) -> None:
        if not (overlong := sample.count([])):
            return
        sampled = "sampled " if len(sample) < len(self.source("train")) else ""
        message = (
            f"{overlong:,} of {len(sample):,} {sampled}training examples of {self.name} are "
            f"longer than train.seq_len={seq_len}"
        )
        if overlong == len(sample):
            raise UserError(f"{message}. Raise it.")
        _log.warning("%s, and are left out.", message)


def _arrays(example: Example) -> list[np.ndarray]:
    return [example.inputs, example.targets, example.starts, *example.fields.values()]


def _batched(items: Iterator[_T], size: int) -> Iterator[list[_T]]:
    while batch := list(itertools.islice(items, size)):
        yield batch
