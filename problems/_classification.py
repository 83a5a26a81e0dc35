"""What the problems whose target is a class have in common."""

import abc
import functools
import logging
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from moe_transformer import UserError
from moe_transformer.data import ExampleProblem, Label

_log = logging.getLogger(__name__)


def class_name(text: str) -> str:
    """The same on every system: macOS stores the accents of a folder's name apart."""
    return unicodedata.normalize("NFC", text.strip())


class Classification(ExampleProblem):
    """Speaks up about classes that look like mistakes."""

    targets = Label()

    @abc.abstractmethod
    def labelled(self, split: str) -> Iterable[tuple[Any, str]]: ...

    def examples(self, split: str) -> Iterator[tuple[Any, str]]:
        classes = set()
        for value, label in self.labelled(split):
            classes.add(label)
            yield value, label
        if split not in self._classes:
            self._classes[split] = classes
            self._check(split, sorted(classes))

    @functools.cached_property
    def _classes(self) -> dict[str, set[str]]:
        """Of each split that has been read. The training split is the first."""
        return {}

    def _check(self, split: str, classes: list[str]) -> None:
        if split == "train" and len(classes) == 1:
            raise UserError(
                f'every training example of {self.name} has the class "{classes[0]}". It needs '
                "two or more: check --data, and which field or folder gives the class."
            )
        spellings: dict[str, str] = {}
        for name in classes:
            if (other := spellings.setdefault(name.casefold(), name)) != name:
                _log.warning('"%s" and "%s" count as two classes in %s.', other, name, self.name)
        if unseen := [name for name in classes if name not in self._classes.get("train", classes)]:
            _log.warning(
                "The %s split of %s has classes that no training example has: %s.",
                *(split, self.name, ", ".join(unseen[:10]) + ", ..." * (len(unseen) > 10)),
            )
