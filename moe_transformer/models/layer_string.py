"""Reads a layer string, such as `timing,(local[window=64],ffn,global+moe,mod(ffn))*3`.

layers := item ("," item)*
item   := ("(" layers ")" | layer ("+" layer)*) ("*" count)*
layer  := name ("[" key "=" value ("," key "=" value)* "]")? ("(" layers ")")?
"""

import dataclasses
import re
from typing import NoReturn

from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import NAME

MAX_CHARACTERS = 10_000
MAX_LAYERS = 2_000
MAX_NESTING = 20

_KEY = re.compile(r"[\w.]+")
_VALUE = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|[^,\[\]()]+")
_COUNT = re.compile(r"0*[1-9][0-9]{0,17}")
_SPACE = re.compile(r"\s*")


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    name: str
    settings: tuple[tuple[str, str], ...] = ()
    inner: "Blocks" = ()


Blocks = tuple[tuple[LayerSpec, ...], ...]
"""Blocks run in order. The layers of one block read the same input, and their outputs add."""


def parse(text: str) -> Blocks:
    """The blocks of a layer string, with repeats written out."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"a layer string has at most {MAX_CHARACTERS:,} characters.")
    parser = _Parser(text)
    blocks = parser.layers(depth=0)
    if parser.at < len(text):
        parser.fail("a comma or the end")
    return blocks


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.count = 0
        self.advance(0)

    def layers(self, depth: int) -> Blocks:
        if depth > MAX_NESTING:
            raise UserError(f"a layer string nests at most {MAX_NESTING} brackets.")
        blocks = self.item(depth)
        while self.accept(","):
            blocks += self.item(depth)
        return blocks

    def item(self, depth: int) -> Blocks:
        before = self.count
        blocks = self.group(depth)
        if not blocks:
            block = [self.layer(depth)]
            while self.accept("+"):
                block.append(self.layer(depth))
            blocks = (tuple(block),)
        while self.accept("*"):
            times = int(self.read(_COUNT, "a count from 1"))
            self.grow((self.count - before) * (times - 1))
            blocks *= times
        return blocks

    def group(self, depth: int) -> Blocks:
        if not self.accept("("):
            return ()
        blocks = self.layers(depth + 1)
        self.expect(")")
        return blocks

    def layer(self, depth: int) -> LayerSpec:
        name = self.read(NAME, "a layer's name")
        self.grow(1)
        settings: list[tuple[str, str]] = []
        if self.accept("["):
            while not settings or self.accept(","):
                key = self.read(_KEY, "a setting's name")
                self.expect("=")
                settings.append((key, self.read(_VALUE, "a value").strip()))
            self.expect("]")
        return LayerSpec(name, tuple(settings), self.group(depth))

    def grow(self, layers: int) -> None:
        self.count += layers
        if self.count > MAX_LAYERS:
            raise UserError(f"a layer string expands to at most {MAX_LAYERS:,} layers.")

    def advance(self, characters: int) -> None:
        space = _SPACE.match(self.text, self.at + characters)
        assert space
        self.at = space.end()

    def accept(self, symbol: str) -> bool:
        if found := self.text.startswith(symbol, self.at):
            self.advance(len(symbol))
        return found

    def expect(self, symbol: str) -> None:
        if not self.accept(symbol):
            self.fail(f'"{symbol}"')

    def read(self, pattern: re.Pattern[str], what: str) -> str:
        if not (match := pattern.match(self.text, self.at)):
            self.fail(what)
        self.advance(len(match[0]))
        return match[0]

    def fail(self, expected: str) -> NoReturn:
        rest = self.text[self.at :][:20]
        found = f"{rest!r} at character {self.at + 1}" if rest else "the end"
        raise UserError(f"expected {expected}, and found {found}.")
