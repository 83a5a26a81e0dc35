"""`moe prepare`: tokenises a corpus once, into shards that `--problem tokens` reads."""

import concurrent.futures
import json
import logging
import multiprocessing
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import filelock

from moe_transformer.config import Experiment
from moe_transformer.data.cache import write_atomically
from moe_transformer.data.encoding import usable_cores
from moe_transformer.data.locations import is_remote, locate, stamps
from moe_transformer.data.manifest import MANIFEST_FILE, PROGRESS_FOLDER, TOKENIZER_FOLDER, Manifest
from moe_transformer.data.problem import DataConfig, DocumentGroup, Problem
from moe_transformer.data.published import PUBLISHED, published_tokenizer
from moe_transformer.data.shard_writing import GroupWriter
from moe_transformer.data.tokenizer import Tokenizer, identity
from moe_transformer.errors import UserError
from moe_transformer.registry import load_user_dir, register, user_dirs
from moe_transformer.ticker import Ticker

_log = logging.getLogger(__name__)
THREADS_IN_A_PROCESS = 4
"""Python reads and parses for about this many threads that tokenise."""
_in_worker: dict[str, Any] = {}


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
    writers = [GroupWriter(out, manifest, group, n) for n, group in enumerate(groups)]
    todo = [n for n in range(len(groups))[share] if not writers[n].written().is_done]
    if todo:
        (out / MANIFEST_FILE).unlink(missing_ok=True)
        _log.info(f"tokenising {len(todo):,} of {len(groups):,} parts on {workers} cores")
        # The library's own pool would take every core. The arenas are for the worker processes.
        with mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false", MALLOC_ARENA_MAX="1024"):
            _work(problem, source, out, manifest, {n: writers[n] for n in todo}, workers)
    written = [writer.written() for writer in writers]
    if left := sum(not own.is_done for own in written):
        _log.info(f"this share is done. The last task to finish writes the manifest: {left} to go.")
        return None
    manifest.shards = [shard for own in written for shard in own.shards]
    if not manifest.shards:
        raise UserError(f"{source.name} is empty. It needs at least one document with text.")
    for each in manifest.shards:
        manifest.tokens[each.split] = manifest.tokens.get(each.split, 0) + each.tokens
        manifest.documents[each.split] = manifest.documents.get(each.split, 0) + each.documents
    write_atomically(out / MANIFEST_FILE, [manifest.model_dump_json(indent=1).encode(), b"\n"])
    return manifest.model_dump()


def _share(shard: str | None) -> slice:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", (shard or "0/1").strip())
    if not found or int(found[1]) >= int(found[2]):
        raise UserError(f"--shard {shard}: use I/N, with I from 0 to N - 1, as in --array=0-15.")
    return slice(int(found[1]), None, int(found[2]))


def _begin(out: Path, source: Problem, groups: Sequence[DocumentGroup]) -> Manifest:
    """The first task stores the tokenizer and the plan. The others must have the same plan."""
    config, progress = source.config[DataConfig], out / PROGRESS_FOLDER
    is_fixed = (
        config.tokenizer.startswith(PUBLISHED) or not register.tokenizer[config.tokenizer].learns
    )
    plan: dict[str, Any] = {
        "data.tokenizer": config.tokenizer,
        "data.vocab_size": None if is_fixed else config.vocab_size,
        "the problem and its settings": f"{type(source).__name__} {source.reading_settings()}",
        **{f"part {number + 1}": _described(group) for number, group in enumerate(groups)},
    }
    if not progress.is_dir() and (out.is_file() or any(out.glob("[!.]*"))):
        raise UserError(f"{out} holds files that are not from `moe prepare`. Use a new --out.")
    record = progress / "plan.json"
    tokenizer = None if record.exists() else _new_tokenizer(source, is_fixed)
    progress.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(record.with_suffix(".lock")):
        if tokenizer and not record.exists():
            tokenizer.save(out / TOKENIZER_FOLDER)
            write_atomically(record, [json.dumps(plan).encode()])
        stored, tokenizer = json.loads(record.read_bytes()), Tokenizer.load(out / TOKENIZER_FOLDER)
        for key in (key for key in stored | plan if stored.get(key) != plan.get(key)):
            # A file that was mended after an error has given no shard yet.
            number = int(key.split()[1]) - 1 if key.startswith("part ") else None
            if any(progress.glob("*-*.json" if number is None else f"*-{number:05}.json")):
                raise UserError(
                    f"{out} was begun with other data or settings: {key} was {stored.get(key)}, "
                    f"and is {plan.get(key)}. Use a new --out."
                )
            if key.startswith("data."):
                (tokenizer := _new_tokenizer(source, is_fixed)).save(out / TOKENIZER_FOLDER)
        if stored != plan:
            write_atomically(record, [json.dumps(plan).encode()])
    return Manifest(
        tokenizer=config.tokenizer,
        tokenizer_sha256=identity(tokenizer)["sha256"],
        vocab_size=tokenizer.vocab_size,
        end_id=tokenizer.end_id,
        dtype="<u2" if tokenizer.vocab_size < 2**16 else "<u4",
    )


def _described(group: DocumentGroup) -> str:
    """A file's name, size and version, which are the same on every host."""
    if not group.file:
        return group.split
    [[_, *stamp]] = stamps([group.file])
    return f"{group.split} {group.file.name} {stamp if is_remote(group.file) else stamp[:2]}"


def _new_tokenizer(source: Problem, is_fixed: bool) -> Tokenizer:
    name = source.config[DataConfig].tokenizer
    if name.startswith(PUBLISHED):
        return published_tokenizer(name)
    return register.tokenizer[name]() if is_fixed else source.prepare().tokenizer


def _work(
    problem: str,
    source: Problem,
    out: Path,
    manifest: Manifest,
    writers: dict[int, GroupWriter],
    workers: int,
) -> None:
    tokenizer, ticker = manifest.load_tokenizer(out), Ticker("tokenising")
    context = multiprocessing.get_context("spawn")
    processes, done = min(-(-workers // THREADS_IN_A_PROCESS), len(writers)), 0
    # What a script or a notebook defines itself, another process cannot load.
    if processes == 1 or "__main__" in (type(source).__module__, type(tokenizer).__module__):
        total = 0

        def count(tokens: int) -> None:
            nonlocal total
            ticker.tick(total := total + tokens, "tokens", done / len(writers))

        for done, writer in enumerate(writers.values()):  # noqa: B007 (`count` reads it)
            writer.write(tokenizer, workers, count)
        return
    shared: Any = context.Value("q")
    facts = user_dirs(), problem, source.config.to_dict(), source.path and str(source.path), out
    pool = concurrent.futures.ProcessPoolExecutor(processes, context, _start, (shared, *facts))
    try:
        pending = {pool.submit(_write, manifest, n, -(-workers // processes)) for n in writers}
        while pending:
            finished, pending = concurrent.futures.wait(pending, 1, "FIRST_EXCEPTION")
            done += len([future.result() for future in finished])
            ticker.tick(shared.value, "tokens", done / len(writers))
    except concurrent.futures.BrokenExecutor:
        raise UserError(
            "a worker was killed. Run this again, perhaps with fewer --workers."
        ) from None
    finally:
        for process in pool._processes.values():  # Or they would finish their files first.
            process.terminate()
        pool.shutdown(cancel_futures=True)


def _start(
    shared: Any, folders: list[str], problem: str, config: Any, data: Any, out: Path
) -> None:
    def end_with_the_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    def count(tokens: int) -> None:
        with shared.get_lock():
            shared.value += tokens

    threading.Thread(target=end_with_the_parent, daemon=True).start()
    logging.disable(logging.WARNING)  # The parent has said all that there is.
    for folder in folders:
        load_user_dir(folder)
    groups = list(register.problem[problem](Experiment(config), data).document_groups())
    _in_worker.update(groups=groups, out=out, count=count)
    _in_worker["tokenizer"] = Tokenizer.load(out / TOKENIZER_FOLDER)


def _write(manifest: Manifest, number: int, threads: int) -> None:
    writer = GroupWriter(_in_worker["out"], manifest, _in_worker["groups"][number], number)
    writer.write(_in_worker["tokenizer"], threads, _in_worker["count"])
