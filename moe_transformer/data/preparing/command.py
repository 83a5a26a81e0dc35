"""`moe prepare`: tokenises a corpus once, into shards that `--problem tokens` reads."""

import functools
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import is_built_in, register
from moe_transformer.data.preparing.groups import (
    GroupWriter,
    ShardFolder,
    Written,
    group_name,
    group_of,
)
from moe_transformer.data.preparing.workers import Workers
from moe_transformer.data.problem import DataConfig, DocumentGroup, Problem
from moe_transformer.data.provenance import CODE_VERSION, digest
from moe_transformer.data.shards.files import id_dtype
from moe_transformer.data.shards.manifest import (
    MANIFEST_FILE,
    PROGRESS_FOLDER,
    TOKENIZER_FOLDER,
    Manifest,
)
from moe_transformer.data.text.encoding import usable_cores
from moe_transformer.data.tokenizers.published import PUBLISHED, published_tokenizer
from moe_transformer.data.tokenizers.tokenizer import Tokenizer, identity
from moe_transformer.storage.locks import locked
from moe_transformer.storage.paths import locate
from moe_transformer.storage.writing import write_atomically

_log = logging.getLogger(__name__)


def prepare(
    data: str | Path | None,
    out: str | Path,
    *,
    problem: str = "text_file",
    config: Experiment | None = None,
    workers: int | None = None,
    shard: str | None = None,
) -> dict[str, Any] | None:
    """Writes shards to `out`, or goes on with them. Returns the manifest once all are there.

    Shards that are there are kept only if they are what it would write now, and else it refuses.
    `config` gives the `data` settings. `shard` is "I/N": this call's share of the files. With over
    4 `workers` it starts processes, so a script needs `if __name__ == "__main__"`.
    """
    share, workers = _share(shard), usable_cores() if workers is None else workers
    if workers < 1:
        raise UserError(f"--workers {workers}: use 1 or more.")
    if "://" in str(out):
        raise UserError(f"--out {out} must be a local or mounted folder.")
    config, out, path = config or Experiment(), Path(out), None if data is None else locate(data)
    source: Problem = register.problem[problem](config, path)
    groups = list(source.document_groups())
    manifest = _begin(out, source, groups)
    folder = ShardFolder(out, manifest)
    pool = Workers(problem, source, folder, workers)
    writers = dict(list(enumerate(folder.writers(source, groups)))[share])
    # Only its ids show what a plug-in's code now does.
    retokenise = not is_built_in(type(folder.tokenizer))
    doubtful = {n: writer for n, writer in writers.items() if writer.needs_check(retokenise)}
    pool.run("checking", functools.partial(GroupWriter.check, retokenise=retokenise), doubtful)
    if todo := {n: writer for n, writer in writers.items() if not writer.written().is_done}:
        (out / MANIFEST_FILE).unlink(missing_ok=True)
        pool.run("tokenising", GroupWriter.write, todo)
    # With new stamps, as a file may have changed meanwhile, or since another task read it.
    all_writers = folder.writers(source, groups)
    if all(writer.written().is_done for writer in all_writers):
        doubtful = {
            number: writer
            for number, writer in enumerate(all_writers)
            if (writer.stamp or number not in writers) and writer.needs_check()
        }
        pool.run("checking", GroupWriter.check, doubtful)
    records = [writer.written() for writer in all_writers]
    if left := sum(not record.is_done for record in records):
        _log.info(f"this share is done. The last task to finish writes the manifest: {left} to go.")
        return None
    return _finish(out, source, manifest, records).model_dump()


def _finish(out: Path, source: Problem, manifest: Manifest, records: Sequence[Written]) -> Manifest:
    """Writes the manifest, which makes the folder whole."""
    manifest.shards = [shard for record in records for shard in record.shards]
    if not manifest.shards:
        raise UserError(f"{source.name} is empty. It needs at least one document with text.")
    for shard in manifest.shards:
        manifest.tokens[shard.split] = manifest.tokens.get(shard.split, 0) + shard.tokens
        manifest.documents[shard.split] = manifest.documents.get(shard.split, 0) + shard.documents
    write_atomically(out / MANIFEST_FILE, [manifest.model_dump_json(indent=1).encode(), b"\n"])
    return manifest


def _share(shard: str | None) -> slice:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", (shard or "0/1").strip())
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--shard {shard}: use I/N, with I from 0 to N - 1, as in --array=0-15.")
    return slice(int(match[1]), None, int(match[2]))


def _begin(out: Path, source: Problem, groups: Sequence[DocumentGroup]) -> Manifest:
    """Stores the tokenizer or, once there are shards, requires theirs to be the same."""
    config, progress = source.config[DataConfig], out / PROGRESS_FOLDER
    if not progress.is_dir() and (out.is_file() or any(out.glob("[!.]*"))):
        raise UserError(f"{out} holds files that are not from `moe prepare`. Use a new --out.")
    begun = {group_of(file) for file in out.glob("*.tokens")}
    if extra := begun - {group_name(group, number) for number, group in enumerate(groups)}:
        raise UserError(
            f"{out / min(extra)}-* are from a part that {source.name} does not have. "
            "Use a new --out, or delete those files."
        )
    record = progress / "plan.json"
    plan = {"data.tokenizer": config.tokenizer, "learned_from": _learned_from(source)}
    is_learned = bool(begun and plan["learned_from"]) and _stored_plan(record) == plan
    tokenizer = Tokenizer.load(out / TOKENIZER_FOLDER) if is_learned else _new_tokenizer(source)
    progress.mkdir(parents=True, exist_ok=True)
    with locked(record.with_suffix(".lock")):
        if not any(out.glob("*.tokens")):
            tokenizer.save(out / TOKENIZER_FOLDER)
        elif reason := _tokenizer_change(out, _stored_plan(record), tokenizer, config.tokenizer):
            raise UserError(f"{out} has shards of another tokenizer: {reason} Use a new --out.")
        write_atomically(record, [json.dumps(plan).encode()])
    return Manifest(
        tokenizer=config.tokenizer,
        tokenizer_sha256=identity(tokenizer)["sha256"],
        vocab_size=tokenizer.vocab_size,
        end_id=tokenizer.end_id,
        dtype=id_dtype(tokenizer.vocab_size).str,
    )


def _stored_plan(record: Path) -> dict[str, Any]:
    return json.loads(record.read_bytes()) if record.exists() else {}


def _learns(config: DataConfig) -> bool:
    name = config.tokenizer
    return not name.startswith(PUBLISHED) and register.tokenizer[name].learns


def _learned_from(source: Problem) -> str | None:
    """Returns the digest of all that a learned vocabulary follows from, if that is known."""
    config = source.config[DataConfig]
    if not (_learns(config) and is_built_in(register.tokenizer[config.tokenizer])):
        return None
    data_key = source._data_key()
    return digest([CODE_VERSION, data_key, config.vocab_size]) if data_key else None


def _new_tokenizer(source: Problem) -> Tokenizer:
    config = source.config[DataConfig]
    if config.tokenizer.startswith(PUBLISHED):
        return published_tokenizer(config.tokenizer)
    return source.prepare().tokenizer if _learns(config) else register.tokenizer[config.tokenizer]()


def _tokenizer_change(
    out: Path, plan: dict[str, Any], tokenizer: Tokenizer, name: str
) -> str | None:
    """Says how `tokenizer` differs from the stored one, if it does."""
    try:
        if identity(Tokenizer.load(out / TOKENIZER_FOLDER)) == identity(tokenizer):
            return None
        is_published = name.startswith(PUBLISHED)
        cause = "its files have" if is_published else "the text, data.vocab_size or the code has"
        reason = f"{name} now gives another vocabulary, as {cause} changed."
    except UserError as error:
        reason = str(error)
    old_name = plan.get("data.tokenizer", name)
    return reason if old_name == name else f"data.tokenizer was {old_name}, and is {name}."
