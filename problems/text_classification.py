"""A class for each text in the user's own tables."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from moe_transformer import Experiment, Section, UserError, register
from moe_transformer.data import DataConfig
from moe_transformer.data.readers import Row, read_rows

from ._blanks import Blanks
from ._classification import Classification, class_name
from ._tables import TableProblem

_SETTING = "text_classification.label_key"
_IDS = ("id", "idx", "index", "uid", "uuid", "row", "unnamed: 0")
_FEW_ROWS, _ENOUGH_ROWS = 10, 10_000


@register.section("text_classification")
class TextClassificationConfig(Section):
    """Where a row has its class. Its text is in `data.text_key`."""

    label_key: str | None = None
    """A field's name or a column's number. Unset, `label`, or the only field besides the text."""


@register.problem
class TextClassification(TableProblem, Classification):
    """Texts and their classes from --data: CSV or JSON Lines, a file or a folder of splits."""

    sections = (TextClassificationConfig,)
    _registered_as = "text_classification"

    def __init__(self, config: Experiment, path: Path | None = None) -> None:
        super().__init__(config, path)
        self._blanks = Blanks()

    def labelled(self, split: str) -> Iterator[tuple[str, str]]:
        for file in self._files[split]:
            yield from self._blanks.counted(self._read(file, split), file)

    def _read(self, file: Path, split: str) -> Iterator[tuple[str, str]]:
        text_key = self.config[DataConfig].text_key
        label_key = self.config[TextClassificationConfig].label_key
        has_header = not (text_key.isdecimal() and (label_key or "1").isdecimal())
        is_guessed = not label_key
        labels: list[str] = []
        for row in read_rows(file, (text_key, label_key or "label"), has_header=has_header):
            text = row.text(text_key, "data.text_key")
            label_key = label_key or _usual_label_key(row, text_key)
            if label_key.casefold() == text_key.casefold():
                raise UserError(f"data.text_key and {_SETTING} are both {text_key}.")
            label = _label(row, label_key)
            if len(labels) < _ENOUGH_ROWS:
                labels.append(label)
            yield text, re.sub(r"^(-?\d+)\.0+$", r"\1", label)
        # The only other field may number the rows.
        key = str(label_key).casefold()
        enough = 2 if key.endswith("id") and not key.startswith(("label", "class")) else _FEW_ROWS
        is_unique = split == "train" and len(set(labels)) == len(labels) >= enough
        if is_guessed and key != "label" and (is_unique or key in _IDS):
            raise UserError(
                f'{file} has no field "label", and "{label_key}" seems to identify rows and not '
                f"their classes. Name the field of the classes by --set {_SETTING}=NAME."
            )


def _usual_label_key(row: Row, text_key: str) -> str:
    others = [name for name in row.fields if name not in row.matching(text_key)]
    return others[0] if len(others) == 1 else "label"


def _label(row: Row, key: str) -> str:
    value = row.value(key, _SETTING)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int):
        return json.dumps(value)
    if isinstance(value, str) and value.strip():
        return class_name(row.text(key, _SETTING))
    raise UserError(
        f'{row.where}: "{key}" is {json.dumps(value, default=repr)[:40]}, not one class. '
        "Give it a name or a whole number, or leave the row out."
    )
