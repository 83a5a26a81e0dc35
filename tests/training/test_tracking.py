import json
import struct

import numpy as np
import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import moe_transformer as moe
from moe_transformer.training.logging import tracking
from moe_transformer.training.logging.samples import samples
from tests.tiny import curve, tiny
from tests.wandb_server import serving


@pytest.fixture(autouse=True)
def fresh_client():
    yield
    wandb.teardown()


@pytest.fixture
def train(tmp_path, corpus):
    options = {"problem": "text_file", "data": corpus, "mesh": "data=1"}
    return lambda steps, mode: moe.train(tiny(), tmp_path, steps=steps, wandb=mode, **options)


def records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which a record may be cut into parts."""
    data, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        at += (-at % 2**15) * (-at % 2**15 < 7)
        _, size, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_offline_has_the_config_every_metric_histograms_and_samples(train, tmp_path):
    train(2, None)
    assert not (tmp_path / "wandb").exists()
    train(4, "offline")
    found = list(records(next(tmp_path.glob("wandb/offline-*/*.wandb"))))
    config = values(next(r.run for r in found if r.HasField("run")).config.update)
    assert (config["moe.num_experts"], config["problem"]) == (4, "text_file")
    logged = {}
    for row in (values(r.history.item) for r in found if r.HasField("history")):
        logged.setdefault(row["step"], {}).update(row)
    for row in moe.runs.read_metrics(tmp_path):  # The steps before tracking began are there too.
        load = row.pop("train/decoder/moe_0/experts/load")
        assert row.items() <= logged[row["step"]].items()
        assert logged[row["step"]]["train/decoder/moe_0/experts/load.values"] == load
    table = json.loads(next(tmp_path.glob("wandb/offline-*/files/media/table/*")).read_text())
    assert table["columns"] == ["input", "output"] and len(table["data"]) == 4


def test_a_resumed_run_continues_the_same_wandb_run(train, monkeypatch):
    monkeypatch.setattr(tracking.Tracker, "log_samples", lambda *_: None)  # It has no file store.
    with serving() as server:
        for key, value in server.environment.items():
            monkeypatch.setenv(key, value)
        train(2, "online")
        train(4, "online")
    (rows,) = server.rows.values()
    assert [row["step"] for row in rows if "train/loss" in row] == [1, 2, 3, 4]
    assert [row["_step"] for row in rows] == list(range(len(rows)))


@pytest.mark.parametrize("fault", ["server", "log", "finish"])
def test_a_failure_only_warns(train, trained, tmp_path, monkeypatch, fault):
    warnings = []
    monkeypatch.setattr(tracking._log, "warning", lambda *text: warnings.append(text))
    with serving() as server:
        server.is_down = True
        if fault == "server":
            for key, value in server.environment.items():
                monkeypatch.setenv(key, value)
        else:
            monkeypatch.setattr(wandb.Run, fault, lambda *_, **__: 1 / 0)
        train(3, "online" if fault == "server" else "offline")
    assert len(warnings) == 1 and "wandb failed" in warnings[0][0]
    losses = [[row["train/loss"] for row in curve(f)[:3]] for f in (tmp_path, trained.directory)]
    assert losses[0] == losses[1]


def test_more_experts_than_wandb_has_bins_keep_their_total():
    shown = tracking._shown([1 / 2000] * 2000)
    assert len(shown.histogram) <= 512 and sum(shown.histogram) == pytest.approx(1)


def test_an_image_model_samples_images_for_validation_inputs(bodies):
    from moe_transformer.evaluation.scores import open_data

    run = bodies("image_transformer")
    (label, image), *_ = samples(run, open_data(run, "validation", None, None))
    assert label in run.model.tasks[0].inputs.names and image.dtype == np.uint8
    assert isinstance(tracking._shown(image), wandb.Image)


def test_an_unknown_mode_is_refused_before_anything_is_made(train, tmp_path):
    with pytest.raises(moe.UserError, match="online or offline"):
        train(1, "on")
    assert not list(tmp_path.iterdir())
