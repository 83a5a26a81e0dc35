import collections
import concurrent.futures
import contextlib
import errno
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import scipy.stats
import yaml

import moe_transformer as moe
from moe_transformer.cli import main
from moe_transformer.experiments.sweeps import agents, pilots, validation, worker
from moe_transformer.experiments.sweeps.definition import read_definition
from moe_transformer.experiments.sweeps.parameter import Parameter
from moe_transformer.experiments.sweeps.validation import validate
from moe_transformer.training import loop
from tests.tiny import TINY, curve
from tests.wandb_server import serving

RATE = "train.learning_rate"
YAML = """\
program: ignored.py
method: grid
metric: {name: eval/loss, goal: minimize}
parameters:
  train:
    parameters:
      learning_rate: {values: [1e-2, 1e30]}
"""


def grid(**more):
    return {"method": "grid", "parameters": {RATE: {"values": [0.3, 0.1, 0.2, 0.4]}}} | more


@pytest.fixture
def sweep(tmp_path, corpus):
    options = {"hparams": "attention_lm_moe_debug", "problem": "text_file", "data": corpus}
    return lambda definition, **more: moe.sweep(definition, tmp_path / "out", **options | more)


@pytest.fixture
def calls(monkeypatch):
    """Stands in for training, with a loss that is lowest at a rate of 0.1."""
    started = []

    def train(config, folder, stop_when, **_):
        started.append(folder.name)
        folder.mkdir(exist_ok=True)
        with (folder / "metrics.jsonl").open("w") as file:
            for step in range(1, 10):
                loss = math.log(config.train.learning_rate / 0.1) ** 2 + 1 / step
                print(json.dumps(row := {"step": step, "eval/loss": loss}), file=file, flush=True)
                if stop_when(row):
                    return

    monkeypatch.setattr(worker, "train", train)
    return started


def test_trials_are_ordinary_runs_and_one_that_diverges_is_recorded(sweep, tmp_path, trained):
    (file := tmp_path / "sweep.yaml").write_text(YAML.replace("1e-2, 1e30", "1e30, 1e-2"))
    settings = {key: value for key, value in TINY.items() if key != RATE}
    bad, good = sweep(file, settings=settings, mesh="data=1")
    assert (bad.state, good.state) == ("failed", "finished") and "not finite" in bad.error
    assert curve(tmp_path / "out" / good.name) == curve(trained.directory)
    assert good.result == curve(trained.directory)[-1]["eval/loss"]
    assert bad.name in moe.compare([tmp_path]).notes[-1]


def test_an_interrupted_sweep_resumes_its_trial_and_repeats_none(sweep, calls, monkeypatch):
    train = worker.train

    def interrupted(*arguments, **options):
        if len(calls) == 2:
            raise KeyboardInterrupt
        train(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(worker, "train", interrupted)
        sweep(grid())
    trials = sweep(grid())
    assert calls == [trial.name for trial in trials] and len(sweep(grid())) == len(calls) == 4
    assert [trial.values[RATE] for trial in trials] == [0.3, 0.1, 0.2, 0.4]
    with pytest.raises(moe.UserError, match=r"another sweep: moe\.k"):
        sweep(grid(), settings={"moe.k": 1})


@pytest.mark.parametrize(("deaths", "state"), [(1, "finished"), (3, "failed")])
def test_a_trial_whose_worker_was_killed_is_taken_over(sweep, calls, tmp_path, deaths, state):
    sweep(grid(), trials=1)
    ledger = json.loads((path := tmp_path / "out/sweep.json").read_text())
    ledger["trials"][0] |= {"state": "running", "starts": [0] * deaths}
    path.write_text(json.dumps(ledger))
    assert [trial.state for trial in sweep(grid())] == [state, *["finished"] * 3]


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.ENOENT])
def test_a_full_disk_is_no_fault_of_a_trial(sweep, calls, monkeypatch, number):
    def train(*_, **__):
        raise moe.TrainingError("not saved") from OSError(number, os.strerror(number))

    with monkeypatch.context() as patch, contextlib.suppress(moe.TrainingError):
        patch.setattr(worker, "train", train)
        sweep(grid())
    assert {t.state for t in sweep(grid())} == {"finished" if number == errno.ENOSPC else "failed"}


def test_workers_share_the_trials(sweep, calls, monkeypatch):
    train, both = worker.train, threading.Barrier(2, timeout=60)
    monkeypatch.setattr(worker, "train", lambda *a, **k: (both.wait(), train(*a, **k)))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(sweep, [grid(), grid()]))
    assert sorted(calls) == [trial.name for trial in sweep(grid()) if trial.state == "finished"]
    assert len(calls) == 4


def test_hyperband_stops_the_trials_that_are_behind(sweep, calls, tmp_path):
    stopping = {"type": "hyperband", "min_iter": 2, "eta": 2}
    trials = sweep(grid(early_terminate=stopping), settings={"train.eval_every": 1})
    assert [trial.state for trial in trials] == ["finished", "finished", "finished", "stopped"]
    assert len(curve(tmp_path / "out/trial_0003")) == 2


def test_a_target_ends_the_sweep(sweep, calls):
    assert len(sweep(grid(metric={"name": "eval/loss", "target": 0.2}))) == 2


def test_bayes_closes_in_and_random_does_not(sweep, calls, tmp_path):
    space = {RATE: {"distribution": "log_uniform_values", "min": 1e-5, "max": 1}}
    late = {}
    for method in ("random", "bayes"):
        definition = {"method": method, "parameters": space}
        sweep(definition, trials=10)
        late[method] = statistics.median(t.result for t in sweep(definition, trials=30)[15:])
        (tmp_path / "out").rename(tmp_path / method)
    assert late["bayes"] < late["random"] / 3


@pytest.mark.parametrize(
    ("spec", "oracle"),
    [
        ({"min": 1.0, "max": 3}, scipy.stats.uniform(1, 2)),
        ({"min": 1, "max": 3}, scipy.stats.randint(1, 4)),
        ({"distribution": "log_uniform_values", "min": 2, "max": 9}, scipy.stats.loguniform(2, 9)),
        ({"distribution": "log_uniform", "min": 0, "max": 1}, scipy.stats.loguniform(1, math.e)),
        ({"distribution": "normal", "mu": 2, "sigma": 3}, scipy.stats.norm(2, 3)),
        ({"distribution": "log_normal", "sigma": 2}, scipy.stats.lognorm(2)),
        ({"values": [0, 1], "probabilities": [0.8, 0.2]}, scipy.stats.bernoulli(0.2)),
    ],
)
def test_distributions_match_scipy(spec, oracle):
    for u in (0.01, 0.3, 0.5, 0.9):
        assert Parameter(**spec).at(u) == pytest.approx(oracle.ppf(u))


def test_a_rounded_range_gives_whole_multiples():
    parameter = Parameter(distribution="q_uniform", min=8, max=24, q=8)
    counts = collections.Counter(repr(parameter.at((i + 0.5) / 100)) for i in range(100))
    assert counts == {"8": 25, "16": 50, "24": 25}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parameters": {"moe.num_expert": {"values": [4]}}}, "Did you mean moe.num_experts"),
        ({"parameters": {"moe.router": {"values": ["hash", "swich"]}}}, "Did you mean switch"),
        ({"parameters": {"moe.k": {"values": [1, 9]}}}, "moe.k=9 is above"),
        ({"parameters": {"attention.num_heads": {"values": [4, 5]}}}, "does not divide"),
        ({"parameters": {"moe.k": {"valeus": [1]}}}, "Did you mean values"),
        ({"parameters": {"moe.k": [1, 2]}}, "moe.k needs value"),
        ({"parameters": {"moe.k": {"min": 2, "max": 1}}}, "the lower first"),
        ({"parameters": {RATE: {"min": 0.1, "max": 1}}}, "a grid needs values"),
        ({"parameters": {"train.seed": {"min": 0, "max": 10**9}}}, "limit is 10,000"),
        ({"parameters": {"variant": {"values": [3]}}}, "not a mapping"),
        ({"method": "random"}, "Give --trials"),
        ({"method": "bayesian"}, "'grid', 'random' or 'bayes'"),
        ({"run_cap": 10_001}, "10000"),
        ({"metric": {"name": "val_loss"}}, "Did you mean eval/loss"),
        ({"metric": {"name": "train/los"}}, "Did you mean train/loss"),
        ({"early_terminate": {"type": "hyperband", "min_iter": 1}}, "needs train.eval_every"),
        (
            {"method": "random", "run_cap": 1, "parameters": {"moe.k": {"min": 1.0, "max": 4.0}}},
            "moe.k=1.0.*integer",
        ),
    ],
)
def test_a_mistake_is_refused_before_any_trial(sweep, calls, tmp_path, change, message):
    with pytest.raises(moe.UserError, match=message):
        sweep(grid(**change))
    assert not (tmp_path / "out").exists()


def test_missing_data_is_refused_and_a_bad_combination_only_fails(sweep, calls, tmp_path):
    with pytest.raises(moe.UserError, match="nowhere"):
        sweep(grid(), data=tmp_path / "nowhere")
    space = {"moe.num_experts": {"values": [2, 8]}, "moe.k": {"values": [4, 1]}}
    assert [t.state for t in sweep(grid(parameters=space))] == ["failed", *["finished"] * 3]


@pytest.mark.parametrize(
    "saved", [YAML.replace("\n", "\r\n"), "\ufeff" + YAML, f"---\n# é\n{YAML}\n\n", YAML.rstrip()]
)
def test_yaml_as_people_save_it(tmp_path, saved):
    (file := tmp_path / "sweep.yaml").write_bytes(saved.encode())
    assert read_definition(file, {}).parameters[RATE].values == ["1e-2", "1e30"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (YAML + "method: random\n", "method is given twice"),
        (YAML + f"  {RATE}: {{value: 1}}\n", "twice"),
        (YAML.replace("  train", "\ttrain"), "line 5 is not valid YAML"),
        ("!!python/name:os.getcwd", "not valid YAML"),
        ("", "is no sweep"),
    ],
)
def test_ambiguous_yaml_is_refused(tmp_path, text, message):
    (file := tmp_path / "sweep.yaml").write_text(text)
    with pytest.raises(moe.UserError, match=message):
        read_definition(file, {})


@pytest.mark.parametrize("name", list(moe.register.sweep))
def test_the_shipped_sweeps_are_valid(name, corpus):
    pinned = {"problem": "text_file", "data_path": str(corpus), "data.tokenizer": "bytes"}
    validate(definition := read_definition(name, pinned))
    assert definition.size() > 1


@pytest.mark.slow
def test_the_same_file_runs_under_wandb_sweep_and_agent(tmp_path, corpus, capsys, trained):
    (file := tmp_path / "sweep.yaml").write_text(YAML)
    flags = [f"--set={key}={value}" for key, value in TINY.items() if key != RATE]
    flags += ["--hparams=attention_lm_moe_debug", "--problem=text_file", f"--data={corpus}"]
    with pytest.raises(SystemExit):
        main(["sweep", str(file), "--out=out", "--mesh=data=1", "--for-wandb", *flags])
    file.write_text(printed := capsys.readouterr().out)
    specs = yaml.safe_load(printed)["parameters"]
    values = {key: spec.get("value", "1e-2") for key, spec in specs.items()}
    with serving([("first", values)]) as server:
        path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
        options = {"cwd": tmp_path, "env": os.environ | server.environment | path, "timeout": 200}
        for command in (["sweep", file], ["agent", "--count=1", "lab/moe-transformer/s"]):
            subprocess.run([sys.executable, "-m", "wandb", *command], check=True, **options)
    assert (
        server.sweep["parameters"].keys() == specs.keys() and server.runs["first"]["sweep"] == "s"
    )
    assert curve(tmp_path / "out/first") == curve(trained.directory)
    reported = [row["eval/loss"] for row in server.rows["first"] if "eval/loss" in row]
    assert reported == [curve(trained.directory)[-1]["eval/loss"]]


@pytest.mark.parametrize("when", ["between commands", "between trials"])
def test_changed_data_is_refused_and_uses_no_trial_up(sweep, tmp_path, corpus, monkeypatch, when):
    (data := tmp_path / "data.txt").write_bytes(text := corpus.read_bytes())
    options = {"settings": TINY | {"train.steps": 1}, "data": data, "mesh": "data=1"}
    del options["settings"][RATE]
    train = worker.train
    monkeypatch.setattr(
        worker, "train", lambda *a, **k: (train(*a, **k), data.write_bytes(2 * text))
    )
    if when == "between commands":
        sweep(grid(), trials=1, **options)
    with pytest.raises(moe.UserError, match=r"split of .* has changed"):
        sweep(grid(), trials=2, **options)
    assert not (tmp_path / "out/trial_0001").exists()
    data.write_bytes(text)
    assert [trial.state for trial in sweep(grid(), trials=2, **options)] == ["finished"] * 2


def test_a_busy_device_uses_no_trial_up_and_a_failed_trial_can_be_retried(
    sweep, calls, monkeypatch
):
    def failing(message, retry_failed=False):
        with monkeypatch.context() as patch:
            patch.setattr(worker, "train", mock.Mock(side_effect=RuntimeError(message)))
            return sweep(grid(), retry_failed=retry_failed)

    with pytest.raises(moe.UserError, match="left for later"):
        failing("The TPU is already in use by process with pid 7")
    assert {trial.state for trial in failing("a fault of its own")} == {"failed"}
    assert {trial.state for trial in failing("RESOURCE_EXHAUSTED", True)} == {"failed"}
    assert {trial.state for trial in sweep(grid())} == {"failed"} and not calls
    assert {trial.state for trial in sweep(grid(), retry_failed=True)} == {"finished"}


def test_log_uniform_with_plain_bounds_is_warned_of(sweep, calls, monkeypatch):
    monkeypatch.setattr(validation._log, "warning", (warnings := []).append)
    rate = {"distribution": "log_uniform", "min": 1e-4, "max": 1e-2}
    sweep({"method": "random", "parameters": {RATE: rate}}, trials=1)
    assert "from 1.0001 to 1.0101" in warnings[0] and "use log_uniform_values" in warnings[0]


def test_a_trial_that_the_agent_stops_exits_0(monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "name")
    monkeypatch.setattr(agents, "train", mock.Mock(side_effect=SystemExit(143)))
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["trial", "--out=unused", '{"hparams": "attention_lm_moe_debug"}'])


def test_each_candidate_gets_the_same_flops_and_its_own_best_rate(sweep, monkeypatch, tmp_path):
    def train(config, folder, stop_when=None, **_):
        folder.mkdir(exist_ok=True)
        loss = math.log(config.train.learning_rate * config.moe.k / 0.04) ** 2
        with (folder / "metrics.jsonl").open("w") as file:
            for step in range(1, config.train.steps + 1):
                row = {"step": step, "tokens": step, "flops": step * config.moe.k, "seconds": step}
                print(json.dumps(row | {"eval/loss": loss}), file=file)

    for module in (worker, pilots):
        monkeypatch.setattr(module, "train", train)
    monkeypatch.setattr(pilots, "is_finished", Path.exists)
    definition = grid(parameters={"train.seed": {"values": [0, 1]}, "moe.k": {"values": [1, 4]}})
    settings = {"train.steps": 100, RATE: 0.01}
    trials = sweep(definition, settings=settings, equal="flops", tune_rate=True)
    assert [[*t.found.values()] for t in trials] == [[100, 0.04], [25, 0.01]] * 2
    with pytest.raises(moe.UserError, match="cannot also vary"):
        moe.sweep(grid(), tmp_path / "other", tune_rate=True)


def test_a_cost_that_follows_the_rate_and_the_seed_still_meets_the_budget(sweep, monkeypatch):
    def spent(train, step):
        return 10 * step + min(step, 30) * (1 + train.seed) * 500 * train.learning_rate

    def train(config, folder, stop_when=None, **_):
        folder.mkdir(exist_ok=True)
        loss = math.log(config.train.learning_rate / 0.04) ** 2
        with (folder / "metrics.jsonl").open("w") as file:
            for step in range(1, config.train.steps + 1):
                row = {"step": step, "tokens": step, "flops": spent(config.train, step)}
                print(json.dumps(row | {"eval/loss": loss}), file=file)

    for module in (worker, pilots):
        monkeypatch.setattr(module, "train", train)
    monkeypatch.setattr(pilots, "is_finished", Path.exists)
    definition = grid(parameters={"train.seed": {"values": [0, 1]}})
    trials = sweep(definition, settings={RATE: 0.01}, equal="flops", budget=3000, tune_rate=True)
    assert [[*t.found.values()] for t in trials] == [[240, 0.04], [180, 0.04]]


class Killed(BaseException):
    """Stands in for SIGKILL, with `killed`."""


def killed(start, out):
    """Runs a sweep until it raises `Killed`, and undoes what no dead worker could have written."""
    with mock.patch.object(worker._Worker, "outside_cause") as outside_cause:
        ledgers = []

        def remember(trial, error):
            ledgers.append((out / "sweep.json").read_bytes())
            return error

        outside_cause.side_effect = remember
        with pytest.raises(Killed):
            start()
    (out / "sweep.json").write_bytes(ledgers[0])


def test_a_tuned_sweep_that_is_killed_in_each_closing_evaluation_has_the_same_answer(
    corpus, tmp_path, monkeypatch
):
    """Each pilot has an earlier evaluation, by which it must not be judged."""
    settings = TINY | {"train.steps": 3, "train.eval_every": 2, "train.eval_batches": 1}
    options = {"hparams": "attention_lm_moe_debug", "problem": "text_file", "data": corpus}
    definition = grid(parameters={"train.seed": {"value": 0}}, tune_rate=True)
    monkeypatch.setattr(pilots, "MOST_RATES", 3)
    validate, victims = loop.validate, set()

    def start(name):
        return moe.sweep(definition, tmp_path / name, settings=settings, mesh="data=1", **options)

    def killed_once(run, *arguments):
        if run.step == 3 and run.directory not in victims:
            victims.add(run.directory)
            raise Killed
        return validate(run, *arguments)

    (whole,) = start("whole")
    monkeypatch.setattr(loop, "validate", killed_once)
    for _ in range(4):  # Three pilots, and the trial.
        killed(lambda: start("stopped"), tmp_path / "stopped")
    (stopped,) = start("stopped")
    assert (stopped.state, stopped.found, stopped.result) == ("finished", whole.found, whole.result)
    for pilot in (tmp_path / "whole/.pilots").glob("[!.]*"):
        assert curve(tmp_path / "stopped/.pilots" / pilot.name) == curve(pilot)


@pytest.mark.slow
def test_a_stop_between_two_rows_leaves_a_pilots_flops_as_they_were(corpus, tmp_path, monkeypatch):
    """The tokens that a capacity drops, and so the cost, differ from step to step."""
    values = TINY | {"hparams": "attention_lm_moe_debug", "problem": "text_file"}
    values |= {"data_path": str(corpus), "moe.capacity_factor": 1}
    values |= {"train.steps": 10, "train.log_every": 5}
    definition = read_definition(grid(equal="flops"), {})

    def flops(name):
        (tmp_path / name).mkdir(exist_ok=True)
        rows = pilots.Pilots(definition, tmp_path / name, "data=1")._measure(values)
        return {row["step"]: row["flops"] for row in rows}

    def interrupt_at_step_8(self, step, stats):
        note_ended(self, step, stats)
        if self.step == 8:
            signal.raise_signal(signal.SIGINT)
            monkeypatch.undo()

    whole, note_ended = flops("whole"), loop._Loop.note_ended
    monkeypatch.setattr(loop._Loop, "note_ended", interrupt_at_step_8)
    with pytest.raises(KeyboardInterrupt):
        flops("stopped")
    assert flops("stopped") == whole and list(whole) == [1, 5, 10]


def test_sigterm_before_the_first_step_is_never_a_death(sweep, calls, monkeypatch):
    def terminated(*_, **__):
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)

    before = signal.getsignal(signal.SIGTERM)
    for _ in range(worker.MAX_STARTS):
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
            patch.setattr(worker, "train", terminated)
            sweep(grid())
    assert {trial.state for trial in sweep(grid())} == {"finished"}
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize("steps_left", [0, 5])
def test_a_trial_that_is_killed_at_a_rung_does_not_slip_past_it(
    sweep, calls, tmp_path, monkeypatch, steps_left
):
    definition = grid(early_terminate={"type": "hyperband", "min_iter": 2, "eta": 100})
    wanted = sweep(definition, settings={"train.eval_every": 1})[-1]
    ledger = json.loads((path := tmp_path / "out/sweep.json").read_text())
    ledger["trials"][-1] |= {"state": "running", "result": None, "rungs": {}}
    path.write_text(json.dumps(ledger))
    (tmp_path / "out" / wanted.name / "checkpoints/2").mkdir(parents=True)

    def resume(config, folder, stop_when, **_):
        for step in range(3, 3 + steps_left):
            with (folder / "metrics.jsonl").open("a") as file:
                print(json.dumps(row := {"step": step, "eval/loss": 0}), file=file)
            if stop_when(row):
                return

    monkeypatch.setattr(worker, "train", resume)
    resumed = sweep(definition, settings={"train.eval_every": 1})[-1]
    assert (resumed.state, resumed.result, resumed.rungs) == (
        "stopped",
        wanted.result,
        wanted.rungs,
    )


@pytest.fixture
def linear_costs(monkeypatch):
    """Stands in for training. A step costs `moe.k`, and a rate of 0.04 is the most accurate."""

    def train(config, folder, stop_when=None, **_):
        folder.mkdir(exist_ok=True)
        accuracy = 1 / (1 + math.log(config.train.learning_rate / 0.04) ** 2)
        with (folder / "metrics.jsonl").open("w") as file:
            for step in range(1, config.train.steps + 1):
                row = {"step": step, "tokens": step, "flops": step * config.moe.k}
                if step % (config.train.eval_every or config.train.steps) == 0:
                    row |= {"eval/loss": 1 / row["flops"], "eval/accuracy": accuracy}
                print(json.dumps(row), file=file)

    for module in (worker, pilots):
        monkeypatch.setattr(module, "train", train)
    monkeypatch.setattr(pilots, "is_finished", Path.exists)


def test_under_equal_flops_a_rung_is_at_equal_flops(sweep, linear_costs):
    stopping = {"type": "hyperband", "min_iter": 1, "eta": 2}
    definition = grid(parameters={"moe.k": {"values": [4, 1]}}, early_terminate=stopping)
    settings = {"train.steps": 40, "train.eval_every": 10}
    costly, cheap = sweep(definition, settings=settings, equal="flops")
    assert cheap.rungs == costly.rungs == {1: 1 / 40, 2: 1 / 80, 4: 1 / 160}


def test_a_metric_with_no_goal_is_searched_in_its_own_direction_or_refused(sweep, linear_costs):
    definition = grid(parameters={"train.seed": {"value": 0}}, tune_rate=True)
    with pytest.raises(moe.UserError, match="goal: maximize or goal: minimize"):
        sweep(definition | {"metric": {"name": "train/decoder/moe_0/router_entropy"}})
    (trial,) = sweep(definition | {"metric": {"name": "eval/accuracy"}}, settings={RATE: 0.01})
    assert trial.found == {RATE: 0.04}


@pytest.mark.parametrize(
    "change",
    [
        *({"name": name} for name in ("trial_0000/../../x", "..", "/x", "", "a\\b", "a\n")),
        {"found": {"data_path": "elsewhere"}},
        {"values": {"data_path": "elsewhere"}},
        {"values": {"rules.warm_start": "elsewhere"}},
    ],
    ids=str,
)
def test_a_ledger_cannot_name_a_path_of_its_own(sweep, calls, tmp_path, change):
    sweep(grid(), trials=1)
    ledger = json.loads((path := tmp_path / "out/sweep.json").read_text())
    (trial,) = ledger["trials"]
    trial |= change | {"state": "running", "values": trial["values"] | change.get("values", {})}
    path.write_text(json.dumps(ledger))
    with pytest.raises(moe.UserError, match=r"sweep\.json"):
        sweep(grid())
    assert len(calls) == 1


def test_the_agents_run_id_cannot_leave_the_folder(monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "..")
    with pytest.raises(moe.UserError, match="WANDB_RUN_ID"):
        agents.run_trial("{}", "unused", None)
