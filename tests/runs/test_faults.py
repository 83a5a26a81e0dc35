"""Each fault loses nothing that was saved, and says what happened."""

import errno
import logging
import resource
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.cli import main
from moe_transformer.core.sharding import make_mesh
from moe_transformer.distributed import memory
from moe_transformer.runs import checkpoint_writer, checkpoints, checksums, read_metrics
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.runs.creation import write_checkpoint
from moe_transformer.runs.deferred import Deferred
from moe_transformer.runs.metrics import MetricsLog
from moe_transformer.training.trainer import Trainer
from tests.interop.stored import MODELS
from tests.tiny import curve, tiny


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.directory, tmp_path / "run")


@pytest.fixture
def said(caplog, monkeypatch):
    logger = logging.getLogger("moe_transformer")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    return caplog


def truncate(folder):
    for path in folder.rglob("d/*"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("item", ["weights", "optimizer"])
def test_a_truncated_newest_checkpoint_gives_way_to_the_one_before(run, trained, said, item):
    truncate(run / "checkpoints/60" / item)
    if item == "weights":
        assert moe.load(run).step == 40
        with pytest.raises(moe.UserError, match="60 cannot be read"):
            moe.load(run, step=60)
    moe.train(tiny(), run, mesh="data=1")
    assert "60 cannot be read" in said.text and "That of step 40 is used" in said.text
    assert curve(run) == curve(trained.directory) and moe.load(run, step=60)
    (kept,) = (run / "damaged").iterdir()
    assert (kept / "60" / item).is_dir() and curve(kept) == curve(run)


def test_with_no_whole_checkpoint_nothing_is_moved(run, trained):
    truncate(run / "checkpoints")
    with pytest.raises(moe.UserError, match="60 cannot be read"):
        moe.train(tiny(), run, mesh="data=1")
    assert saved_steps(run) == [20, 40, 60] and curve(run) == curve(trained.directory)


def test_a_torn_last_line_of_metrics_is_dropped(run, trained, said):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 61, "train/lo')
    assert curve(run) == curve(trained.directory)
    moe.train(tiny(), run, mesh="data=1", steps=62)
    assert "cut short" in said.text and [row["step"] for row in curve(run)] == [*range(1, 63)]


def test_a_checkpoint_that_cannot_be_written_leaves_the_earlier_ones(tmp_path, corpus, trained):
    """A limit on a file's size makes writes fail part-way, as a full disk does."""
    options = {"problem": "text_file", "data": corpus, "mesh": "data=1"}
    config = tiny({"train.log_every": 60})
    moe.train(config, tmp_path, steps=20, **options)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(row):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    try:
        with pytest.raises(
            moe.TrainingError, match=r"step 40 was not saved.*Earlier ones are kept"
        ):
            moe.train(tiny({"train.log_every": 30}), tmp_path, stop_when=fill_the_disk, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_steps(tmp_path) == [20]
    moe.train(config, tmp_path, **options)
    assert curve(tmp_path)[-1] == curve(trained.directory)[-1]


def test_a_full_disk_is_named(run, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = (run / "metrics.jsonl").read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(SystemExit):
        main(["train", f"--run-dir={run}", "--steps=61", "--mesh=data=1"])
    assert "The disk is full" in capsys.readouterr().err
    assert (run / "metrics.jsonl").read_bytes() == before and not list(run.glob("*.partial"))


def test_a_model_that_cannot_fit_is_refused_with_its_size(tmp_path, corpus, trained, monkeypatch):
    config = tiny({"moe": {"num_experts": 2**14, "hidden_sizes": 2**20}})
    # Three matrices of 16 x 2**20 for each expert, in four float32 copies once it trains.
    with pytest.raises(moe.UserError, match=r"take 12,288\.0 GiB on this machine"):
        Trainer(config, 11, make_mesh("data=1"), will_run=True)
    with pytest.raises(moe.UserError, match=r"the parameters take 3,072\.0 GiB on this machine"):
        moe.train(config, tmp_path / "run", problem="text_file", data=corpus, mesh="data=1")
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(memory, "host_bytes", lambda: 1000)
    with pytest.raises(moe.UserError, match=r"the weights of .* take"):
        moe.load(trained.directory)


def test_a_row_that_grows_is_appended_and_ends_as_one_line(tmp_path):
    log, path = MetricsLog(tmp_path, 0), tmp_path / "metrics.jsonl"
    inode = path.stat().st_ino
    for row in ({"step": 1, "a": 1}, {"step": 1, "b": 2}, {"step": 2, "a": 3}):
        log.write(row)
        assert path.stat().st_ino == inode  # A rewrite for each would take quadratic time.
    rows = [{"step": 1, "a": 1, "b": 2}, {"step": 2, "a": 3}]
    assert list(read_metrics(tmp_path)) == rows
    log.close()
    assert list(read_metrics(tmp_path)) == rows and len(path.read_text().splitlines()) == 2


def flip_a_bit(item):
    path = max(item.rglob("d/*"), key=lambda path: path.stat().st_size)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_flipped_bit_is_noticed(run, said):
    flip_a_bit(run / "checkpoints/60/weights")
    assert moe.load(run).step == 40 and "does not match its checksum" in said.text


def test_an_incomplete_save_is_not_reported_as_saved(run, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "_MANIFEST", "never_written")
    with pytest.raises(moe.TrainingError, match="step 61 was not saved"):
        moe.train(tiny(), run, steps=61, mesh="data=1")
    assert saved_steps(run) == [20, 40, 60]


@pytest.mark.parametrize("name", ["proj [v2]/moe[k=2]", "a*b?/**/c%20d#e|f{g}'h"])
def test_any_legal_path_holds_a_run(tmp_path, corpus, trained, monkeypatch, name):
    (folder := tmp_path / name).mkdir(parents=True)
    monkeypatch.setenv("MOE_CACHE_DIR", str(folder / "cache"))
    data = shutil.copy(corpus, folder)
    for steps in (1, 2):
        moe.train(
            tiny(), folder / "run", problem="text_file", data=data, steps=steps, mesh="data=1"
        )
    assert curve(folder / "run")[1]["train/loss"] == curve(trained.directory)[1]["train/loss"]
    moe.fork(folder / "run", folder / "fork")
    assert moe.load(folder / "fork").step == 2


def test_a_backslash_is_refused_before_the_first_step(tmp_path, corpus):
    with pytest.raises(moe.UserError, match="has a backslash"):
        moe.train(tiny(), tmp_path / "a\\b", problem="text_file", data=corpus)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_that_release_1_left_without_a_manifest_is_recovered(run, trained):
    step = run / "checkpoints/60"
    for path in [step / "checksums.json", *step.glob("*/manifest.ocdbt"), *step.glob("*/d/*")]:
        path.unlink()
    files, loaded = set(run.rglob("*")), moe.load(run, step=60, mesh="data=1")
    assert set(run.rglob("*")) == files
    assert moe.evaluate(loaded)["loss"] == curve(trained.directory)[-1]["eval/loss"]


def test_an_error_in_evaluation_first_saves_the_good_steps(tmp_path, corpus, trained, monkeypatch):
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path / "cache"))
    data, run = Path(shutil.copy(corpus, tmp_path)), tmp_path / "run"
    config, options = tiny({"train.eval_every": 7}), {"problem": "text_file", "mesh": "data=1"}

    def rename(row):
        return row["step"] == 1 and not data.rename(tmp_path / "moved.txt")

    with pytest.raises(moe.UserError, match="does not exist"):
        moe.train(config, run, data=data, stop_when=rename, **options)
    assert saved_steps(run) == [7]
    moe.train(config, run, data=tmp_path / "moved.txt", steps=8, **options)
    assert curve(run)[7]["train/loss"] == curve(trained.directory)[7]["train/loss"]


def test_a_save_outlasts_orbax_usual_deadline(tmp_path, monkeypatch):
    """Orbax's threads see a clock on which writing the array takes a day."""
    from orbax.checkpoint._src.futures import future

    days, clock = [], time.time
    monkeypatch.setattr(future, "time", SimpleNamespace(time=lambda: clock() + 86400 * len(days)))

    def slow():
        time.sleep(0.3)
        days.append(1)
        time.sleep(0.3)
        return np.ones(2, np.float32)

    write_checkpoint(tmp_path, 0, {"weights": {"w": Deferred((2,), np.dtype("f4"), slow)}})
    assert checkpoints.Stored(tmp_path, 0, "weights").read(("w",)).tolist() == [1, 1]


def test_the_leader_reads_back_no_file_that_another_process_has_summed(tmp_path, monkeypatch):
    for name in ("ocdbt.process_0/d/a", "ocdbt.process_1/d/b", "manifest.ocdbt"):
        (path := tmp_path / "weights" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    read, checksum = [], checksums.size_and_crc
    monkeypatch.setattr(checksums, "size_and_crc", lambda f: read.append(f.name) or checksum(f))
    for index in (1, 0):
        with monkeypatch.context() as patch:
            patch.setattr("jax.process_index", lambda index=index: index)
            checksums.sum_own_files(tmp_path / "weights")
    checksums.write_checksums(tmp_path)
    assert read == ["b", "a", "manifest.ocdbt"] and not checksums.find_damage(tmp_path, "weights")
    (tmp_path / "weights/ocdbt.process_1/d/b").write_text("other")
    assert "process_1/d/b does not match" in checksums.find_damage(tmp_path, "weights")


@pytest.mark.parametrize(
    ("own", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("4:memory:/docker/abc\n3:cpuset:/", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_conversion_heeds_the_limit_of_its_container(tmp_path, monkeypatch, own, file):
    (tmp_path / "own").write_text(own)
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(f"{2**29}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    with pytest.raises(moe.UserError, match=r"this machine has 0\.5 GiB"):
        moe.import_hf(MODELS / "llama", tmp_path / "run")
