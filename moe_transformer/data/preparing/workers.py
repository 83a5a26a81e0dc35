"""Shares the groups of `moe prepare` among threads and processes."""

import concurrent.futures
import dataclasses
import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import load_user_dir, register, user_dirs
from moe_transformer.core.ticker import Ticker
from moe_transformer.data.preparing.groups import GroupWriter, OnTokens, ShardFolder
from moe_transformer.data.problem import Problem
from moe_transformer.data.shards.manifest import Manifest

_log = logging.getLogger(__name__)
THREADS_IN_A_PROCESS = 4
"""Python reads and parses for about this many threads that tokenise."""
_in_worker: dict[str, Any] = {}

Job = Callable[[GroupWriter, int, OnTokens], None]
"""A method of a writer, which takes the number of threads."""


@dataclasses.dataclass(frozen=True)
class Workers:
    """`problem` is the registered name of `source`, by which another process builds it."""

    problem: str
    source: Problem
    folder: ShardFolder
    cores: int

    def run(self, doing: str, job: Job, writers: Mapping[int, GroupWriter]) -> None:
        """Does the job for each writer, given by its group's number."""
        if not writers:
            return
        _log.info(f"{doing} {len(writers):,} part{'s' * (len(writers) > 1)} on {self.cores} cores")
        processes = min(-(-self.cores // THREADS_IN_A_PROCESS), len(writers))
        modules = type(self.source).__module__, type(self.folder.tokenizer).__module__
        # The library's own pool would take every core. The arenas are for the worker processes.
        with mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false", MALLOC_ARENA_MAX="1024"):
            # What a script or a notebook defines itself, another process cannot load.
            if processes == 1 or "__main__" in modules:
                self._run_here(job, writers, Ticker(doing))
            else:
                self._run_in_processes(job, writers, Ticker(doing), processes)

    def _run_here(self, job: Job, writers: Mapping[int, GroupWriter], ticker: Ticker) -> None:
        total = done = 0

        def count(tokens: int) -> None:
            nonlocal total
            total += tokens
            ticker.tick(total, "tokens", done / len(writers))

        for writer in writers.values():
            job(writer, self.cores, count)
            done += 1

    def _run_in_processes(
        self, job: Job, writers: Mapping[int, GroupWriter], ticker: Ticker, processes: int
    ) -> None:
        context = multiprocessing.get_context("spawn")
        total: Any = context.Value("q")
        data = self.source.path and str(self.source.path)
        problem = self.problem, self.source.config.to_dict(), data
        arguments = total, user_dirs(), *problem, self.folder.path, self.folder.manifest
        pool = concurrent.futures.ProcessPoolExecutor(processes, context, _start, arguments)
        threads, done = -(-self.cores // processes), 0
        try:
            pending = {pool.submit(_do, job, number, threads) for number in writers}
            while pending:
                finished, pending = concurrent.futures.wait(pending, 1, "FIRST_EXCEPTION")
                done += len([future.result() for future in finished])
                ticker.tick(total.value, "tokens", done / len(writers))
        except concurrent.futures.BrokenExecutor:
            raise UserError(
                "a worker was killed. Run this again, perhaps with fewer --workers."
            ) from None
        finally:
            for process in pool._processes.values():  # Or they would finish their files first.
                process.terminate()
            pool.shutdown(cancel_futures=True)


def _start(
    total: Any,
    plug_in_folders: list[str],
    problem: str,
    config: dict[str, Any],
    data: Any,
    out: Path,
    manifest: Manifest,
) -> None:
    def end_with_the_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    def count(tokens: int) -> None:
        with total.get_lock():
            total.value += tokens

    threading.Thread(target=end_with_the_parent, daemon=True).start()
    logging.disable(logging.WARNING)  # The parent has said all that there is.
    for folder in plug_in_folders:
        load_user_dir(folder)
    source = register.problem[problem](Experiment(config), data)
    writers = ShardFolder(out, manifest).writers(source, list(source.document_groups()))
    _in_worker.update(writers=writers, count=count)


def _do(job: Job, number: int, threads: int) -> None:
    job(_in_worker["writers"][number], threads, _in_worker["count"])
