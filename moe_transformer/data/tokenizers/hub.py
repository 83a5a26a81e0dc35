"""A Hugging Face model's folder: fetching its files, and reading their text and JSON."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moe_transformer.core.errors import UserError, without_secrets

CONFIG_FILE = "config.json"


class ModelFolder:
    """A local folder, or else a model on the Hub, of which only the files asked for are fetched."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self.revision = os.fspath(name), revision
        self.folder = Path(name).expanduser()
        self.is_local = self.folder.is_dir()
        if not self.name.strip():
            raise UserError("the model's name is empty. Give a folder, or a name on the Hub.")
        if self.folder.is_file():
            raise UserError(f"{name} is a file. Give the folder that has {CONFIG_FILE}.")
        if self.is_local and revision:
            raise UserError(f"--revision is for a model on the Hub, and {name} is a folder.")
        if self.is_local:
            self.name = str(self.folder.resolve())

    def fetch(self, files: Sequence[str]) -> None:
        """Those that exist are then in `folder`, and all from the commit of the first call."""
        if self.is_local:
            return
        import huggingface_hub
        from huggingface_hub import errors

        try:
            place = huggingface_hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=list(files)
            )
        except errors.HFValidationError:
            raise UserError(
                f"{self.name} is not a folder, or a name on the Hub such as OWNER/MODEL."
            ) from None
        except Exception as error:  # Its errors, and its HTTP client's, have no common base.
            cause = " ".join(without_secrets(str(error)).split())[:400]
            raise UserError(
                f"{self.name} is not a folder, and cannot be fetched from the Hugging Face Hub "
                f"({type(error).__name__}: {cause})"
            ) from None
        self.folder = Path(str(place))
        self.revision = self.folder.name

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def read_text(self, file: str) -> str:
        if not self.has(file):
            raise UserError(f"{self.name} has no {file}.")
        data = (self.folder / file).read_bytes()
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeError as error:
            raise UserError(f"{file} of {self.name} is not Unicode text: {error}.") from None

    def read_json(self, file: str) -> dict[str, Any]:
        text = self.read_text(file)
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file} of {self.name} is not JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise UserError(f"{file} of {self.name} is not a JSON object.")
        return fields
