"""The sources that a problem's examples are read from: a copy in the cache, and a share of one."""

import functools
import hashlib
import reprlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.core.tasks import Image, Label, Modality
from moe_transformer.data.cache import CachedShard
from moe_transformer.data.order import shuffled
from moe_transformer.data.problem import Remembered
from moe_transformer.data.source import Pair, Source
from moe_transformer.data.tokenizers.tokenizer import to_utf8

_BLOCK_INDICES = 2**16


class Share(Source):
    """The examples at these places in one fixed shuffle of another source."""

    def __init__(self, source: Source, places: range) -> None:
        self._source, self._places = source, places
        self._is_hashed_whole = source._is_hashed_whole
        self._block = functools.lru_cache(64)(self._indices)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Pair:
        block, slot = divmod(index, _BLOCK_INDICES)
        return self._source[int(self._block(block)[slot])]

    def fingerprint(self) -> str:
        return f"{len(self):,} of {self._source.fingerprint()}"

    def _indices(self, block: int) -> np.ndarray:
        places = self._places[block * _BLOCK_INDICES : (block + 1) * _BLOCK_INDICES]
        return shuffled(places, len(self._source), seed=0)


class Contents(NamedTuple):
    """What a pass over a split's examples finds, as JSON values."""

    digest: str
    examples: int
    labels: list[list[str]]
    """Those among the inputs, and those among the targets."""
    shapes: list[list[int]]
    """The same for the images' shape, which is empty for another modality."""


class Spooled(Source):
    """An iterable's examples, copied to the cache. `examples` is called once for each pass."""

    _is_hashed_whole = True

    def __init__(
        self,
        name: str,
        examples: Callable[[], Iterable[Pair]],
        modalities: tuple[Modality | None, Modality],
        remembered: Remembered,
    ) -> None:
        self._name, self._examples, self._modalities = name, examples, modalities
        self._remembered = remembered

    def __len__(self) -> int:
        return self.contents.examples

    def __getitem__(self, index: int) -> Pair:
        inputs, targets = self._shard.records(2 * range(len(self))[index], 2)
        return self._value(0, inputs), self._value(1, targets)

    def fingerprint(self) -> str:
        return f"{self.contents.digest} ({len(self):,} examples)"

    @functools.cached_property
    def contents(self) -> Contents:
        def read() -> Contents:
            records = self._records()
            try:
                while True:
                    next(records)
            except StopIteration as end:
                return end.value

        return Contents(*self._remembered(read))

    @functools.cached_property
    def _shard(self) -> CachedShard:
        def build() -> Iterator[np.ndarray]:
            contents = yield from self._records()
            if contents != self.contents:
                raise UserError(
                    f"{self._name} changed between two readings. Its examples must be the same, "
                    "and in the same order, each time."
                )

        return CachedShard("examples", (self.fingerprint(),), build)

    def _records(self) -> Generator[np.ndarray, None, Contents]:
        """Yields each input and each target as bytes, and returns what it found."""
        digest, number = hashlib.sha256(), 0
        labels: list[set[str]] = [set(), set()]
        shapes = [side.shape if isinstance(side, Image) else () for side in self._modalities]
        for number, pair in enumerate(self._examples(), 1):
            where = f"example {number:,} of {self._name}"
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise UserError(f"{where} is {reprlib.repr(pair)}, not an (input, target) pair.")
            for side, (value, modality) in enumerate(zip(pair, self._modalities, strict=True)):
                if isinstance(modality, Image):
                    shapes[side] = shapes[side] or np.shape(value)
                    modality = Image(shapes[side])
                require_valid(value, modality, where)
                if isinstance(modality, Label):
                    labels[side].add(value)
                data = value.tobytes() if shapes[side] else to_utf8(value or "", where)
                digest.update(len(data).to_bytes(8, "little") + data)
                yield np.frombuffer(data, np.uint8)
        digest.update(repr(shapes).encode())
        sorted_labels = [sorted(names) for names in labels]
        return Contents(digest.hexdigest()[:16], number, sorted_labels, [*map(list, shapes)])

    def _value(self, side: int, data: np.ndarray) -> Any:
        if shape := self.contents.shapes[side]:
            return data.reshape(shape)
        return data.tobytes().decode() if self._modalities[side] else None


def require_valid(value: Any, modality: Modality | None, where: str) -> None:
    """Refuses a value that is not of this modality."""
    is_array = isinstance(value, np.ndarray)
    if isinstance(modality, Image):
        is_image = is_array and value.ndim == 3 and value.size > 0
        fits = is_image and (value.dtype, value.shape) == (np.uint8, modality.shape)
        wanted = f"a uint8 array of height, width and channels {modality.shape}"
        wanted += " (images.size scales files to it)"
    elif modality:
        fits, wanted = isinstance(value, str), "a str"
    else:
        fits, wanted = value is None, "None"
    if not fits:
        shown = f"a {value.dtype} array {value.shape}" if is_array else reprlib.repr(value)
        raise UserError(f"{where} has {shown} where it needs {wanted}.")
