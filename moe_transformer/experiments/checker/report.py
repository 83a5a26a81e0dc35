"""What the checker found, as values and as a table."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Finding:
    result: Literal["kept", "broken", "declared", "unconfirmed", "refused", "untested"]
    """docs/checking.md explains each. Only `broken` fails the check."""
    detail: str = ""
    """The smallest failing case, or what limited the test."""


@dataclasses.dataclass(frozen=True)
class CheckReport:
    """A finding for each promise. `str(report)` is the table."""

    subject: str
    promises: dict[str, Finding]

    @property
    def ok(self) -> bool:
        """Whether no undeclared promise is broken."""
        return all(finding.result != "broken" for finding in self.promises.values())

    def assert_ok(self) -> None:
        """Fails a test, with the table, unless `ok`."""
        __tracebackhide__ = True  # pytest then points at the caller's line.
        if not self.ok:
            raise AssertionError(str(self))

    def __bool__(self) -> bool:
        """Without this, `assert check(...)` could never fail."""
        return self.ok

    def __str__(self) -> str:
        rows = [("promise", "result", "detail")]
        rows += [
            (name, "BROKEN" if finding.result == "broken" else finding.result, finding.detail)
            for name, finding in self.promises.items()
        ]
        lines = (f"{name:20}{result:13}{detail}".rstrip() for name, result, detail in rows)
        return "\n".join([self.subject, *lines])
