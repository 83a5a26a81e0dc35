"""Reads the collectives and the loops of a compiled program from its HLO text."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}(?!\})", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)$", re.M)
_CALLEE = re.compile(r"(?:calls=|to_apply=|branch_computations=\{)%([^\s,}]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_LIMIT = re.compile(r"s32\[\]\S* constant\((\d+)\)")  # In a loop's condition.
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
    chains = set()
    for computation, shape, operation, operands, rest, times in _instructions(text):
        match = re.fullmatch(_KINDS, operation)
        if not match or re.search(r"replica_groups=\{\{\d+\}", rest):  # Each device is alone.
            continue
        # A collective that overlaps a chain of fusions is written out in each of them.
        if chain := re.search(r'chain_id="(\d+)"', rest):
            if chain[1] in chains:
                continue
            chains.add(chain[1])
        sizes = [*map(_bytes, operands)]
        kind, size = match[1], sum(sizes)
        if kind == "all-gather":  # The result of a -start also lists the operands.
            size = _bytes(shape) - size * bool(match[2])
        if kind == "ragged-all-to-all":  # An even load fills the smaller buffer.
            size = min(sizes[:2])
        if computation.startswith("all-reduce-scatter"):  # A TPU fuses it with a slice.
            kind = "reduce-scatter"
        yield Collective(kind, size, times)


def host_waits(text: str) -> int:
    """How many conditionals and loops of unknown length a GPU's program enters in one run."""
    return sum(
        own.times
        for own in _instructions(text)
        if own.operation == "conditional"
        or (own.operation == "while" and not _TRIPS.search(own.rest))
    )


class _Instruction(NamedTuple):
    computation: str
    shape: str
    operation: str
    operands: list[str]
    """Their shapes."""
    rest: str
    times: int


def _instructions(text: str) -> Iterator[_Instruction]:
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def walk(computation: str, times: int) -> Iterator[_Instruction]:
        instructions = _INSTRUCTION.findall(bodies[computation])
        shapes = {name: shape for name, shape, *_ in instructions}
        for _, shape, operation, names, rest in instructions:
            operands = [shapes.get(name, "") for name in re.findall(r"%([^\s,]+)", names)]
            yield _Instruction(computation, shape, operation, operands, rest, times)
            if loop := re.search(r"condition=%([^\s,]+), body=%([^\s,]+)", rest):
                limit = _TRIPS.search(rest) or _LIMIT.search(bodies[loop[1]])
                yield from walk(loop[2], times * int(limit[1] if limit else 0))
            elif not operation.endswith(("-done", "-update")):
                for callee in _CALLEE.findall(rest):
                    yield from walk(callee, times)

    return walk(next(name for entry, name, _ in found if entry), 1)


def _bytes(shape: str) -> int:
    return sum(
        math.prod(map(int, re.findall(r"\d+", sizes))) * int(bits or 8) // 8
        for bits, sizes in re.findall(r"\b[a-z]+(\d*)\[([\d,]*)\]", shape)
    )
