"""What the problems share whose rows may hold chat messages."""

import abc
import json
from collections.abc import Iterator
from typing import Any

from moe_transformer import UserError
from moe_transformer.data import MaskedProblem, Tokenizer
from moe_transformer.data.readers import Row

from ._messages import AsWritten, read_as_json
from ._tables import TableProblem


class MessageTable(TableProblem, MaskedProblem):
    """An example is a row's fields as JSON. A mistake in tokenising it names its line."""

    @abc.abstractmethod
    def read(self, row: Row, as_written: AsWritten) -> dict[str, Any]:
        """Returns a row's fields, checked and in one form."""

    @abc.abstractmethod
    def encode(self, fields: dict[str, Any], tokenizer: Tokenizer) -> Any:
        """Returns what `tokenize` gives."""

    def examples(self, split: str) -> Iterator[tuple[None, str]]:
        return ((None, text) for _, text in self._rows(split))

    def tokenize(self, text: str, tokenizer: Tokenizer) -> Any:
        try:
            return self.encode(json.loads(text), tokenizer)
        except UserError as error:
            rows = (row for split in self._files for row in self._rows(split))
            where = next((where for where, other in rows if other == text), "a conversation")
            raise UserError(f"{where}: {error}") from None

    def _rows(self, split: str) -> Iterator[tuple[str, str]]:
        return (row for file in self._files[split] for row in read_as_json(file, self.read))
