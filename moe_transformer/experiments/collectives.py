"""Reads the collectives of a compiled program from its HLO text."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}(?!\})", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)$", re.M)
_KINDS = (
    r"(all-gather|all-reduce|reduce-scatter|(?:ragged-)?all-to-all|collective-permute)(-start)?"
)


class Collective(NamedTuple):
    kind: str
    size: int
    """The bytes of its operands, or for an all-gather of its result."""
    times: int
    """How often a step runs it. It is 0 inside a loop whose length depends on the data."""


def collective_bytes(text: str) -> dict[str, int]:
    totals: collections.Counter[str] = collections.Counter()
    for kind, size, times in collectives(text):
        totals[kind] += size * times
    return dict(sorted((+totals).items()))


def collectives(text: str) -> Iterator[Collective]:
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}
    chains = set()

    def walk(computation: str, times: int) -> Iterator[Collective]:
        instructions = _INSTRUCTION.findall(bodies[computation])
        shapes = {name: shape for name, shape, *_ in instructions}
        for _, shape, operation, operands, rest in instructions:
            if match := re.fullmatch(_KINDS, operation):
                if re.search(r"replica_groups=\{\{\d+\}", rest):  # Each device is alone.
                    continue
                # A collective that overlaps a chain of fusions is written out in each of them.
                if chain := re.search(r'chain_id="(\d+)"', rest):
                    if chain[1] in chains:
                        continue
                    chains.add(chain[1])
                sizes = [_bytes(shapes[name]) for name in re.findall(r"%([^\s,]+)", operands)]
                kind, size = match[1], sum(sizes)
                if kind == "all-gather":  # The result of a -start also lists the operands.
                    size = _bytes(shape) - size * bool(match[2])
                if kind == "ragged-all-to-all":  # An even load fills the smaller buffer.
                    size = min(sizes[:2])
                if computation.startswith("all-reduce-scatter"):  # A TPU fuses it with a slice.
                    kind = "reduce-scatter"
                yield Collective(kind, size, times)
            elif loop := re.search(r"condition=%([^\s,]+), body=%([^\s,]+)", rest):
                limit = re.search(r"s32\[\]\S* constant\((\d+)\)", bodies[loop[1]])
                yield from walk(loop[2], times * int(limit[1] if limit else 0))
            elif not operation.endswith(("-done", "-update")):
                for callee in re.findall(
                    r"(?:calls=|to_apply=|branch_computations=\{)%([^\s,}]+)", rest
                ):
                    yield from walk(callee, times)

    return walk(next(name for entry, name, _ in found if entry), 1)


def _bytes(shape: str) -> int:
    return sum(
        math.prod(map(int, re.findall(r"\d+", sizes))) * int(bits or 8) // 8
        for bits, sizes in re.findall(r"\b[a-z]+(\d*)\[([\d,]*)\]", shape)
    )
