"""Runs a sweep's trials, one after another, beside any other workers on the same folder."""

import contextlib
import errno
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_transformer.core.errors import TrainingError, UserError, is_disk_full
from moe_transformer.core.sharding import make_mesh
from moe_transformer.distributed.signals import exiting_on_sigterm
from moe_transformer.experiments.sweeps.definition import (
    Definition,
    parse_definition,
    read_definition,
)
from moe_transformer.experiments.sweeps.forecast import forecast
from moe_transformer.experiments.sweeps.ledger import (
    LEDGER_FILE,
    Ledger,
    Trial,
    editing,
    read_ledger,
)
from moe_transformer.experiments.sweeps.pilots import Pilots
from moe_transformer.experiments.sweeps.recipe import as_found, recipe
from moe_transformer.experiments.sweeps.rungs import Rungs
from moe_transformer.experiments.sweeps.same_data import (
    require_same_data,
    require_same_plug_ins,
)
from moe_transformer.experiments.sweeps.validation import validate
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.runs.record import read_record
from moe_transformer.storage.locks import Busy, locked
from moe_transformer.storage.paths import absolute, is_there, locate
from moe_transformer.training import evaluate, train
from moe_transformer.training.logging.tracking import require_mode

_log = logging.getLogger(__name__)
_BUSY = re.compile(
    "Unable to initialize backend|already in use|resource busy|DEVICES?_UNAVAILABLE"
    "|another process is training"
)
_OF_THE_MACHINE = (errno.EIO, errno.ESTALE, errno.EROFS, errno.EMFILE, errno.ENOTCONN)
MAX_STARTS = 3
"""A trial that dies this often before it or a pilot saves anything new has failed."""


def sweep(
    definition: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    hparams: str | None = None,
    problem: str | None = None,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trials: int | None = None,
    mesh: str | None = None,
    wandb: str | None = None,
    retry_failed: bool = False,
    equal: str | None = None,
    budget: float | None = None,
    tune_rate: bool | None = None,
    ladder: int | None = None,
) -> list[Trial]:
    """Runs or resumes a sweep, given as a registered name, a YAML file or a mapping.

    `hparams`, `problem`, `data` and `settings` hold for every trial, and `trials` replaces
    `run_cap`. `retry_failed` starts the failed trials again. `equal`, `budget`, `tune_rate` and
    `ladder` replace those keys. It returns every trial, once none is left to start.
    """
    if "://" in str(out):
        raise UserError(f"--out {out}: workers share a sweep by file locks, so use a local folder.")
    require_mode(wandb)
    make_mesh(mesh)
    fairness = {"equal": equal, "budget": budget, "tune_rate": tune_rate, "ladder": ladder}
    chosen = read_definition(
        definition, pinned(hparams, problem, data, settings), trials, **fairness
    )
    if not chosen.size():
        raise UserError(f"a {chosen.method} search has no end. Give --trials, or a run_cap.")
    worker = _Worker(chosen, Path(out), {"mesh": mesh, "wandb": wandb}, retry_failed)
    with exiting_on_sigterm():  # So that a stop during set-up never counts as a death.
        if chosen.ladder:
            forecast(chosen, read_ledger(Path(out)).trials, worker.pilots.seconds_per_flop)
        while True:
            with contextlib.ExitStack() as holding:
                if not (trial := worker.claim(holding)):
                    return read_ledger(Path(out)).trials
                worker.run(trial)


def pinned(
    hparams: str | None,
    problem: str | None,
    data: str | Path | None,
    settings: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """As a sweep's parameters."""
    given = {
        "hparams": hparams,
        "problem": problem,
        "data_path": data and str(absolute(locate(data))),
    }
    return {key: value for key, value in given.items() if value} | dict(
        sorted((settings or {}).items())
    )


class _Worker:
    def __init__(
        self, definition: Definition, out: Path, options: dict[str, Any], retry_failed: bool
    ) -> None:
        self.definition, self.out, self.options = definition, out, options
        others = any(not path.name.startswith(LEDGER_FILE) for path in out.glob("[!.]*"))
        if out.is_file() or (others and not (out / LEDGER_FILE).exists()):
            raise UserError(f"{out} holds files that are not a sweep's. Use a new --out.")
        earlier = read_ledger(out).trials if (out / LEDGER_FILE).exists() else []
        self.pilots = Pilots(definition, out, options["mesh"])
        require_same_data(out, earlier)
        require_same_plug_ins(out, earlier)
        validate(definition, is_new=not earlier)
        out.mkdir(parents=True, exist_ok=True)
        with self.editing() as ledger:
            self.require_same_sweep(ledger)
            ledger.definition = definition.to_dict()
            for trial in (t for t in ledger.trials if retry_failed and t.state == "failed"):
                trial.state, trial.error, trial.starts = "running", None, []

    def require_same_sweep(self, ledger: Ledger) -> None:
        """The file may be someone else's, and only this definition may say what a trial reads."""
        path = self.out / LEDGER_FILE
        definition = parse_definition(ledger.definition, str(path))
        stored, given = definition.search_space(), self.definition.search_space()
        for key in stored | given:
            if stored.get(key) != given.get(key):
                raise UserError(
                    f"{self.out} holds another sweep: {key} is {stored.get(key)} there, and "
                    f"{given.get(key)} here. Use a new --out."
                )
        for trial in ledger.trials:
            if not definition.contains(trial.values):
                raise UserError(
                    f"{path} gives {trial.name} values that are not this sweep's. Use a new --out."
                )
        begun = 1 + max((trial.values.get("rung", -1) for trial in ledger.trials), default=-1)
        if begun > (self.definition.ladder or 0):
            raise UserError(f"{self.out} has begun {begun} rungs. Give at least as many.")

    def editing(self) -> Any:
        return editing(self.out, self.definition.to_dict())

    def claim(self, holding: contextlib.ExitStack) -> Trial | None:
        """One whose worker has died, which frees its lock, or else a new one."""
        from moe_transformer.experiments.sweeps.search import next_trial

        with self.editing() as ledger:
            for trial in (trial for trial in ledger.trials if trial.state == "running"):
                if self.take(trial, holding):
                    return trial
            if len(ledger.trials) >= (self.definition.size() or 0) or self.is_met(ledger.trials):
                return None
            ledger.trials.append(trial := next_trial(self.definition, ledger.trials))
            self.take(trial, holding)
            return trial

    def take(self, trial: Trial, holding: contextlib.ExitStack) -> bool:
        try:
            holding.enter_context(
                locked(self.out / f".{trial.name}.lock", refusal="it is running.")
            )
        except Busy:
            return False
        saved = max(saved_steps(self.out / trial.name), default=0)
        trial.starts.append(saved + self.pilots.saved_steps())
        return True

    def is_held(self, trial: Trial) -> bool:
        try:
            with locked(self.out / f".{trial.name}.lock", refusal="it is running."):
                return False
        except Busy:
            return True

    def is_met(self, trials: list[Trial]) -> bool:
        metric = self.definition.metric
        results = (t.result for t in trials if t.state == "finished" and t.result is not None)
        target = metric.target
        return target is not None and any(metric.cost(r) <= metric.cost(target) for r in results)

    def run(self, trial: Trial) -> None:
        varied = json.dumps(self.definition.varied(trial.values))
        _log.info("%s of %d: %s", trial.name, self.definition.size(), varied)
        try:
            self.train(trial)
        except BaseException as error:  # A user's own layer may raise anything.
            if cause := self.outside_cause(trial, error):
                trial.starts.pop()
                raise cause from cause.__cause__
            is_ours = isinstance(error, UserError | TrainingError)
            trial.state, trial.error = "failed", str(error) if is_ours else repr(error)
            _log.warning("%s failed: %s", trial.name, trial.error)
        finally:
            with self.editing() as ledger:
                ledger.trials = [trial if t.name == trial.name else t for t in ledger.trials]

    def outside_cause(self, trial: Trial, error: BaseException) -> BaseException | None:
        """What to stop this worker with, if the error is no fault of the trial's."""
        if (
            not isinstance(error, Exception)
            or getattr(error, "errno", 0) in _OF_THE_MACHINE
            or is_disk_full(error)
        ):
            return error
        with self.editing() as ledger:  # No worker claims a trial meanwhile.
            trials = ledger.trials
            has_company = any(self.is_held(t) for t in trials if t.name != trial.name)
        if _BUSY.search(str(error)) or (has_company and "RESOURCE_EXHAUSTED" in str(error)):
            return UserError(
                f"{trial.name} did not get its device or its folder, which another process may "
                f"hold, and is left for later: {str(error).splitlines()[0]}"
            )
        try:
            require_same_data(self.out, trials)
            if (data := trial.values.get("data_path")) and not is_there(locate(data)):
                return error
        except UserError as changed:
            return changed
        return None

    def train(self, trial: Trial) -> None:
        if trial.starts.count(trial.starts[-1]) > MAX_STARTS:
            raise TrainingError(f"its worker died {MAX_STARTS} times, perhaps for lack of memory.")
        folder, name = self.out / trial.name, self.definition.metric.name
        require_same_data(self.out, read_ledger(self.out).trials, recipe(trial.values))
        trial.found = trial.found or self.pilots.settings(trial.values)
        config, problem, data = recipe(as_found(trial.values, trial.found))
        rungs = Rungs(self.definition, folder, config.train.steps)
        run = train(
            config, folder, problem=problem, data=data, stop_when=rungs.stop_when, **self.options
        )
        rungs.catch_up()
        if not rungs.values:
            raise UserError(f"it logged no {name}.")
        if self.definition.ladder and "test" in read_record(folder).fingerprint:
            try:
                trial.test = evaluate(run, "test")
            except UserError as error:  # Many data sets keep their test labels secret.
                _log.warning("%s has no score on the test split: %s", trial.name, error)
        trial.rungs, trial.result = rungs.reached(), rungs.values[-1]
        trial.state = "stopped" if rungs.is_behind else "finished"
        _log.info("%s %s with %s %.4f", trial.name, trial.state, name, trial.result)
