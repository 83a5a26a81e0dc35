"""Makes a folder that is whole or absent, such as a run that starts from given weights."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from moe_transformer.config import Experiment
from moe_transformer.data import Tokenizer
from moe_transformer.data.cache import in_bucket
from moe_transformer.errors import UserError
from moe_transformer.models import abstract_model, model_size
from moe_transformer.runs.checkpoints import CheckpointWriter
from moe_transformer.runs.deferred import Deferred
from moe_transformer.runs.record import RECORD_FILE, Record
from moe_transformer.runs.run import TOKENIZER_FOLDER


def create_run(
    run_dir: Path, record: Record, tokenizer: Tokenizer, weights: Mapping[str, Any]
) -> None:
    """A run whose checkpoint of step 0 has `weights`, which may be `Deferred`, and no optimizer."""
    size = counted_size(record, tokenizer)
    with new_folder(run_dir) as folder:
        tokenizer.save(folder / TOKENIZER_FOLDER)
        with CheckpointWriter(folder, keep=1) as checkpoints:
            checkpoints.save(0, {"weights": {p: Deferred.of(a) for p, a in weights.items()}})
        record.model_copy(update={"size": size}).write(folder)


def counted_size(record: Record, tokenizer: Tokenizer) -> dict[str, int]:
    config = Experiment(record.config)
    model = abstract_model(config, tokenizer.vocab_size, record.model_tasks())
    return model_size(model, config.train.seq_len)


def require_vacant(folder: Path, ours: Path | None = None) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a new or empty folder.")
    if found := sorted(path.name for path in folder.glob("*") if path != ours):
        raise UserError(f"{folder} is not empty: it has {found[0]}. Name a new or empty folder.")


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Gives a place to write, whose content becomes `folder` if the block ends well.

    A bucket cannot rename, so there the block writes in place, and must write config.json last.
    """
    require_vacant(folder)
    if in_bucket(folder):
        try:
            yield folder
        except BaseException:
            folder.rmtree(missing_ok=True)  # type: ignore[attr-defined]
            raise
        return
    # An empty folder that exists may be a mount or the working directory, so it is filled instead.
    exists = folder.exists()
    staging = (folder if exists else folder.parent) / f".{uuid.uuid4().hex}.partial"
    staging.mkdir(parents=True)
    try:
        yield staging
        require_vacant(folder, staging)
        if not exists:
            staging.rename(folder)
            return
        for path in sorted(staging.iterdir(), key=lambda path: path.name == RECORD_FILE):
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
