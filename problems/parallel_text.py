"""Translation, or any other text to text, on the user's own files."""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import pydantic

from moe_transformer import Experiment, Section, UserError, register
from moe_transformer.data import DataConfig, ExampleProblem, read_lines, split_pattern
from moe_transformer.data.readers import read_rows, uncompressed_name

from ._blanks import Blanks
from ._split_files import data_path, relative, split_files, table_filter, visible_files

_log = logging.getLogger(__name__)

_Pair = tuple[str, str]
_USUAL = ("source", "target"), ("src", "tgt"), ("src", "trg"), ("input", "target"), ("en", "de")
_SETTINGS = "parallel_text.source", "parallel_text.target"
_HOW = "--set parallel_text.source=NAME --set parallel_text.target=NAME"


@register.section("parallel_text")
class ParallelTextConfig(Section):
    """Which file or column is which. Unset: source and target, src and tgt, or en and de."""

    source: str | None = None
    """A word in the input files' names, such as `en`, or a column's name or number."""
    target: str | None = None
    """The same for the outputs."""

    @pydantic.model_validator(mode="after")
    def _differ(self) -> Self:
        if self.source and self.source.lower() == (self.target or "").lower():
            raise ValueError(f"{' and '.join(_SETTINGS)} are both {self.source}")
        return self

    def candidates(self) -> tuple[_Pair, ...]:
        if self.source and self.target:
            return ((self.source, self.target),)
        if self.source or self.target:
            raise UserError(f"set both {' and '.join(_SETTINGS)}, or neither.")
        return _USUAL


class _Part(NamedTuple):
    """A table, or two aligned files."""

    files: tuple[Path, ...]
    read: Callable[[], Iterator[_Pair]]


@register.problem
class ParallelText(ExampleProblem):
    """Pairs of texts from --data: two aligned files a split (train.en, train.de), or TSV."""

    sections = (ParallelTextConfig,)
    metrics = ("bleu",)

    def __init__(self, config: Experiment, path: Path | None = None) -> None:
        super().__init__(config, path)
        self._blanks = Blanks()

    def splits(self) -> tuple[str, ...]:
        return tuple(self._parts)

    def files_read(self) -> list[Path]:
        parts = itertools.chain.from_iterable(self._parts.values())
        return [file for part in parts for file in part.files]

    def examples(self, split: str) -> Iterator[_Pair]:
        for part in self._parts[split]:
            yield from self._blanks.counted(part.read(), part.files[0])

    @functools.cached_property
    def _parts(self) -> dict[str, list[_Part]]:
        path = data_path(self.path, "parallel_text", "a folder of aligned files, or a TSV file")
        candidates = self.config[ParallelTextConfig].candidates()
        sides = _Sides.choose(split_pattern(path)[0], candidates)
        is_table = table_filter(path)
        wanted = f"tables, and no files named for {' and '.join(sides.words)}. Name yours by {_HOW}"
        splits = split_files(
            path, self.config[DataConfig], lambda file: is_table(file) or sides.has(file), wanted
        )
        parts_by_split = {}
        for split, files in splits.items():
            tables = dict.fromkeys(file for file in files if file == path or is_table(file))
            aligned = sides.paired([file for file in files if file not in tables])
            parts = [
                _Part((file,), functools.partial(_table, file, _columns(file, candidates)))
                for file in tables
            ]
            parts += [_Part(pair, functools.partial(_aligned, *pair)) for pair in aligned]
            if len({part.files[0].parent for part in parts}) > 1:
                _log.warning("The %s split joins files from several folders in %s.", split, path)
            parts_by_split[split] = parts
        return parts_by_split


class _Sides:
    """Tells source files from target files by the last of two words that their path has."""

    def __init__(self, folder: Path, words: _Pair) -> None:
        self._folder, self.words = folder, words
        a, b = map(re.escape, sorted(words, key=len, reverse=True))  # pt-BR comes before pt.
        # The en-de of train.en-de.en names the corpus, not a side.
        self._pattern = re.compile(rf"(?<![^\W_])(?:{a}-{b}|{b}-{a}|({a}|{b}))(?![^\W_])", re.I)

    @classmethod
    def choose(cls, path: Path, candidates: tuple[_Pair, ...]) -> "_Sides":
        """Returns the first candidate that has files on both sides, or else on one."""
        files = list(visible_files(path)) if path.is_dir() else []
        return max(
            (cls(path, words) for words in candidates),
            key=lambda sides: len({sides._side(file)[0] for file in files if sides.has(file)}),
        )

    def has(self, file: Path) -> bool:
        return bool(self._side(file)[1])

    def paired(self, files: list[Path]) -> list[tuple[Path, Path]]:
        pairs: dict[str, dict[int, Path]] = {}
        for file in files:
            side, rest = self._side(file)
            if not rest:
                raise UserError(f"{file} is no table, and is named for neither side. Use {_HOW}.")
            if (other := pairs.setdefault(rest, {}).setdefault(side, file)) != file:
                raise UserError(f"{other} and {file} look like copies. Keep one of them.")
        for pair in pairs.values():
            if len(pair) == 1:
                [(side, file)] = pair.items()
                raise UserError(
                    f"{file} has no partner: a file named like it, with {self.words[1 - side]} "
                    f"for {self.words[side]}. Add it, or name the two sides by {_HOW}."
                )
        return [(pair[0], pair[1]) for pair in pairs.values()]

    def _side(self, file: Path) -> tuple[int, str]:
        """Returns 0 or 1, and the name that it shares with its partner, or "" on neither side."""
        name = uncompressed_name(relative(file, self._folder).lower())
        if not (marks := [match for match in self._pattern.finditer(name) if match[1]]):
            return 0, ""
        start, stop = marks[-1].span()
        return int(name[start:stop] == self.words[1].lower()), f"{name[:start]}*{name[stop:]}"


def _aligned(source: Path, target: Path) -> Iterator[_Pair]:
    """Yields the files' lines in pairs, but not those that are blank in both."""
    ends = {source: 0, target: 0}
    pairs = itertools.zip_longest(read_lines(source), read_lines(target), fillvalue="")
    for number, pair in enumerate(pairs, 1):
        written = [file for file, line in zip(ends, pair, strict=True) if line.strip()]
        ends |= dict.fromkeys(written, number)
        if written:
            yield pair[0], pair[1]
    short, long = sorted(ends, key=ends.__getitem__)
    if ends[short] != ends[long]:
        raise UserError(
            f"{long}, line {ends[short] + 1:,} has no partner: it has {ends[long]:,} lines and "
            f"{short} has {ends[short]:,}. Look for a missing line, or a stray line break, in or "
            "before that one."
        )


def _columns(file: Path, candidates: tuple[_Pair, ...]) -> _Pair:
    """Returns the names or numbers of a table's source and target columns."""
    if not (first := next(read_rows(file, has_header=False), None)) or len(candidates) == 1:
        return candidates[0]
    is_numbered = all(map(str.isdecimal, first.fields))  # Its header, if any, is then this row.
    cells = map(str, first.fields.values()) if is_numbered else first.fields
    names = {name.strip().lower() for name in cells}
    for words in (*candidates, *((f"translation.{a}", f"translation.{b}") for a, b in candidates)):
        if names.issuperset(words):
            return words
    if not is_numbered or len(first.fields) != 2:
        raise UserError(
            f"{first.where} has {len(first.fields)} field(s), and none of the usual names. Choose "
            f"two by {_HOW}, with numbers from 1 for a table that has no header. A TSV has tabs "
            "between its columns, and no title. For aligned files, give --data their folder."
        )
    _log.warning("%s is read as a pair. If it is a header, add %s.", first.where, _HOW)
    return "1", "2"


def _table(file: Path, columns: _Pair) -> Iterator[_Pair]:
    for row in read_rows(file, columns, has_header=not all(map(str.isdecimal, columns))):
        source, target = map(row.text, columns, _SETTINGS)
        yield source, target
