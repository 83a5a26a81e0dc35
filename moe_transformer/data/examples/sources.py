"""Examples that can be read in any order, without holding them in memory."""

import abc
import array
import functools
import hashlib
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.core.tasks import Image, Label, Modality
from moe_transformer.data.cache import Cached
from moe_transformer.data.text.stream import shuffled
from moe_transformer.data.tokenizers.tokenizer import to_utf8

Example = tuple[Any, Any]
"""An input, or None, and a target."""


class Source(abc.ABC):
    """One split's examples, by index."""

    _is_hashed_whole = False
    """Whether its fingerprint is known to be a digest of every example."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: int) -> Example: ...

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A readable line that changes when the examples do."""


class Share(Source):
    """The examples at these places in one fixed shuffle of another source."""

    def __init__(self, source: Source, places: range) -> None:
        self._source, self._places = source, places
        self._is_hashed_whole = source._is_hashed_whole
        self._block = functools.lru_cache(64)(self._indices)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Example:
        return self._source[int(self._block(index // 2**16)[index % 2**16])]

    def fingerprint(self) -> str:
        return f"{len(self):,} of {self._source.fingerprint()}"

    def _indices(self, block: int) -> np.ndarray:
        return shuffled(self._places[block * 2**16 :][: 2**16], len(self._source), seed=0)


class Summary(NamedTuple):
    digest: str
    examples: int
    names: tuple[set[str], set[str]]
    """The labels among the inputs, and among the targets."""
    shapes: tuple[tuple[int, ...], ...]
    """The same for the images' shape."""


class Spooled(Source):
    """An iterable's examples, copied to the cache. `examples` is called once for each pass."""

    _is_hashed_whole = True

    def __init__(
        self,
        name: str,
        examples: Callable[[], Iterable[Example]],
        modalities: tuple[Modality | None, Modality],
        remembered: Callable[[Callable[[], Any]], Any] = lambda compute: compute(),
    ) -> None:
        self._remembered = remembered
        self._name, self._examples, self._modalities = name, examples, modalities

    def __len__(self) -> int:
        return self.summary.examples

    def __getitem__(self, index: int) -> Example:
        data = self._stored
        at = len(data) - 8 * (2 * (len(self) - range(len(self))[index]) + 1)
        start, middle, stop = data[at : at + 24].view(np.int64).tolist()
        return self._value(0, data[start:middle]), self._value(1, data[middle:stop])

    def fingerprint(self) -> str:
        return f"{self.summary.digest} ({len(self):,} examples)"

    @functools.cached_property
    def summary(self) -> Summary:
        def read() -> Any:
            found: list[Summary] = []
            for _ in self._fields(found):
                pass
            return found[0]._replace(names=[*map(sorted, found[0].names)])  # type: ignore[arg-type]

        digest, examples, (inputs, targets), shapes = self._remembered(read)
        return Summary(digest, examples, (set(inputs), set(targets)), tuple(map(tuple, shapes)))

    @functools.cached_property
    def _stored(self) -> Cached:
        """Every field's bytes, and then where each one starts."""

        def build() -> Iterator[bytes]:
            edges, found = array.array("q", [0]), list[Summary]()
            for field in self._fields(found):
                edges.append(edges[-1] + len(field))
                yield field
            if found != [self.summary]:
                raise UserError(
                    f"{self._name} changed between two readings. Its examples must be the same, "
                    "and in the same order, each time."
                )
            yield edges.tobytes()

        return Cached("examples", (self.fingerprint(),), build)

    def _fields(self, found: list[Summary]) -> Iterator[bytes]:
        """Each input and target as bytes. At the end, their summary joins `found`."""
        digest, number = hashlib.sha256(), 0
        names: tuple[set[str], set[str]] = set(), set()
        shapes = [m.shape if isinstance(m, Image) else () for m in self._modalities]
        for number, example in enumerate(self._examples(), 1):
            where = f"example {number:,} of {self._name}"
            if not (isinstance(example, tuple | list) and len(example) == 2):
                raise UserError(f"{where} is {reprlib.repr(example)}, not an (input, target) pair.")
            for side, (value, modality) in enumerate(zip(example, self._modalities, strict=True)):
                if isinstance(modality, Image):
                    shapes[side] = shapes[side] or np.shape(value)
                    modality = Image(shapes[side])
                require_valid(value, modality, where)
                if isinstance(modality, Label):
                    names[side].add(value)
                field = value.tobytes() if shapes[side] else to_utf8(value or "", where)
                digest.update(len(field).to_bytes(8, "little") + field)
                yield field
        digest.update(repr(shapes).encode())
        found.append(Summary(digest.hexdigest()[:16], number, names, tuple(shapes)))

    def _value(self, side: int, data: np.ndarray) -> Any:
        if shape := self.summary.shapes[side]:
            return data.reshape(shape)
        return self._modalities[side] and data.tobytes().decode()


def require_valid(value: Any, modality: Modality | None, where: str) -> None:
    if isinstance(modality, Image):
        wanted = f"a uint8 array of height, width and channels {modality.shape}"
        wanted += " (images.size scales files to it)"
        is_array = isinstance(value, np.ndarray) and value.ndim == 3 and value.size > 0
        fits = is_array and (value.dtype, value.shape) == (np.uint8, modality.shape)
    else:
        wanted, fits = ("a str", isinstance(value, str)) if modality else ("None", value is None)
    if not fits:
        is_array = isinstance(value, np.ndarray)
        found = f"a {value.dtype} array {value.shape}" if is_array else reprlib.repr(value)
        raise UserError(f"{where} has {found} where it needs {wanted}.")
