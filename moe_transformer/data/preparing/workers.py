"""Shares the groups of `moe prepare` among threads and processes."""

import dataclasses
import importlib
import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from moe_transformer.core.allocator import give_threads_arenas
from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.progress import progress
from moe_transformer.core.registry import is_built_in, load_user_dir, register, user_dirs
from moe_transformer.data.preparing.groups import GroupWriter, OnTokens, ShardFolder
from moe_transformer.data.problem import Problem
from moe_transformer.data.shards.manifest import Manifest

_log = logging.getLogger(__name__)
_THREADS_IN_A_PROCESS = 4
"""Python reads and parses for about this many threads that tokenise."""

_writers_in_worker: list[GroupWriter] = []

Job = Callable[[GroupWriter, int, OnTokens], None]
"""A method of a writer, which takes the number of threads."""


class _Recipe(NamedTuple):
    """All that another process needs to build the same writers."""

    user_dirs: list[str]
    plug_in_modules: list[str]
    problem: str
    config: dict[str, Any]
    data: str | None
    out: Path
    manifest: Manifest


@dataclasses.dataclass(frozen=True)
class Workers:
    """`problem` is the registered name of `source`."""

    problem: str
    source: Problem
    folder: ShardFolder
    cores: int

    def run(self, doing: str, job: Job, writers: Mapping[int, GroupWriter]) -> None:
        """Does the job for each writer, given by its group's number."""
        if not writers:
            return
        _log.info(f"{doing} {len(writers):,} part{'s' * (len(writers) > 1)} on {self.cores} cores")
        processes = min(-(-self.cores // _THREADS_IN_A_PROCESS), len(writers))
        if processes > 1 and (recipe := self._recipe()):
            self._run_in_processes(doing, job, list(writers), recipe, processes)
            return
        with progress(doing, "tokens") as bar:
            for number, writer in enumerate(writers.values(), 1):
                bar.set_postfix_str(f"part {number:,} of {len(writers):,}", refresh=False)
                job(writer, self.cores, bar.update)

    def _recipe(self) -> _Recipe | None:
        """Returns None if a script, a notebook or a function defines a plug-in that is in use."""
        entries = [
            type(self.source),
            type(self.folder.tokenizer),
            *register.reader.plug_ins.values(),
        ]
        plug_ins = [entry for entry in entries if not is_built_in(entry)]
        if any(e.__module__ == "__main__" or "<locals>" in e.__qualname__ for e in plug_ins):
            return None
        return _Recipe(
            user_dirs(),
            [entry.__module__ for entry in plug_ins],
            self.problem,
            self.source.config.to_dict(),
            str(self.source.path) if self.source.path else None,
            self.folder.path,
            self.folder.manifest,
        )

    def _run_in_processes(
        self, doing: str, job: Job, numbers: list[int], recipe: _Recipe, processes: int
    ) -> None:
        context, threads = multiprocessing.get_context("spawn"), -(-self.cores // processes)
        # The workers end when this pipe closes, by an error here or by this process's death.
        lifeline, held_end = context.Pipe(duplex=False)
        pool = ProcessPoolExecutor(processes, context, _start_worker, (recipe, lifeline))
        try:
            with pool, lifeline, held_end:
                tasks = [pool.submit(_work, job, number, threads) for number in numbers]
                pool.submit(int)  # The pool watches a new worker only from the next task on.
                for task in progress(doing, "parts", as_completed(tasks), len(tasks)):
                    task.result()
        except BrokenExecutor:
            raise UserError(
                "a worker was killed. Run this again, perhaps with fewer --workers."
            ) from None


def _start_worker(recipe: _Recipe, lifeline: Connection) -> None:
    def end_with_the_lifeline() -> None:
        lifeline.poll(None)
        os._exit(1)

    give_threads_arenas()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its own pool would take every core.
    threading.Thread(target=end_with_the_lifeline, daemon=True).start()
    logging.disable(logging.WARNING)  # The parent has said all that there is.
    for folder in recipe.user_dirs:
        load_user_dir(folder)
    for module in recipe.plug_in_modules:
        importlib.import_module(module)
    source = register.problem[recipe.problem](Experiment(recipe.config), recipe.data)
    groups = list(source.document_groups())
    _writers_in_worker.extend(ShardFolder(recipe.out, recipe.manifest).writers(source, groups))


def _work(job: Job, number: int, threads: int) -> None:
    job(_writers_in_worker[number], threads, lambda tokens: None)
