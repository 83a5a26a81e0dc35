import collections
import json
import math
import shutil

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.core.sharding import make_mesh
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.storage.locks import locked
from moe_transformer.training.run_setup import open_run
from tests.tiny import curve, pack, tiny


def train(run_dir, data, settings=None, **options):
    options = {"problem": "text_file", "mesh": "data=1"} | options
    return moe.train(tiny(settings), run_dir, data=data, **options)


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained.directory, tmp_path / "moved")


def test_the_debug_set_beats_a_unigram_model_of_bytes(tmp_path):
    config = moe.hparams("attention_lm_moe_debug")
    run = moe.train(config, tmp_path / "run", mesh="data=1")
    dataset = moe.register.problem["python_stdlib"](config).prepare()
    counts = collections.Counter()
    for batch in dataset.eval_batches("validation", 64, 1024):
        counts.update(batch["targets"][batch["weights"] > 0].tolist())
    unigram = -sum(n / counts.total() * math.log(n / counts.total()) for n in counts.values())
    rows = curve(run.directory)
    assert [row["step"] for row in rows] == [1, *range(10, 151, 10)]
    assert rows[-1]["eval/loss"] < unigram - 0.3


def test_metrics_and_provenance_are_recorded(trained):
    row = curve(trained.directory)[-1]
    load = np.array(row["train/decoder/moe_0/experts/load"])
    assert load.sum() == pytest.approx(1, abs=1e-4)
    assert row["train/decoder/moe_0/experts/dead"] == (load == 0).sum()
    entropy = -sum(p * np.log(p) for p in load if p)
    assert row["train/decoder/moe_0/experts/entropy"] == pytest.approx(entropy, abs=1e-4)
    terms = [row[f"train/aux/decoder/moe_0/{name}"] for name in ("importance", "load")]
    assert row["train/aux_loss"] == pytest.approx(sum(terms))
    assert 2 < row["epochs"] < 3
    [environment] = json.loads((trained.directory / "config.json").read_text())["history"]
    assert environment["versions"]["numpy"] == np.__version__


def test_evaluation_counts_each_token_once_at_any_batch_size(trained, corpus):
    text = corpus.read_text("utf-8")
    held_out = text[int(0.9 * len(text)) :].encode()
    stream, nats = [256, *held_out, 256], 0.0
    windows = [stream[i : i + 17] for i in range(0, len(stream) - 1, 16)]
    hidden = trained.model(pack(*([window[:-1]] for window in windows), length=16))[0]
    for window, logits in zip(windows, np.array(trained.model.logits(hidden), float), strict=True):
        nats += sum(
            np.log(np.exp(z).sum()) - z[t] for z, t in zip(logits, window[1:], strict=False)
        )
    for size in (8, 5):
        scores = moe.evaluate(
            moe.load(trained.directory, settings={"train.batch_size": size}, mesh="data=1")
        )
        assert scores["tokens"] == len(held_out) + 1
        assert scores["loss"] == pytest.approx(nats / scores["tokens"], rel=1e-5)
        assert scores["bits_per_byte"] == pytest.approx(
            nats / math.log(2) / len(held_out), rel=1e-5
        )
    assert curve(trained.directory)[-1]["eval/loss"] == pytest.approx(scores["loss"], rel=1e-5)


def test_a_moved_run_resumes_exactly_over_the_debris_of_a_kill(trained, copy, corpus, tmp_path):
    shutil.rmtree(copy / "checkpoints/60")
    (copy / "checkpoints/40").rename(copy / "checkpoints/40.orbax-checkpoint-tmp")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6')
    train(copy, shutil.copy(corpus, tmp_path / "elsewhere.txt"))
    assert curve(copy) == curve(trained.directory)
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["20", "40", "60"]


def test_an_evaluation_that_was_cut_off_is_made_up(trained, copy, corpus):
    rows = [{k: v for k, v in row.items() if "eval/" not in k} for row in curve(copy)]
    (copy / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train(copy, corpus)
    assert curve(copy) == curve(trained.directory)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"moe.k": 1}, "moe.k: stored 2, given 1"),
        ({"train.seed": 1}, "train.seed: stored 0, given 1"),
        ({"data.tokenizer": "sentencepiece"}, "data.tokenizer: stored bytes"),
    ],
)
def test_other_settings_are_refused_with_the_difference(copy, corpus, settings, message):
    before = contents(copy)
    with pytest.raises(moe.UserError, match=message):
        train(copy, corpus, settings)
    assert contents(copy) == before


def test_changed_settings_are_recorded_only_with_the_steps_that_used_them(copy, corpus):
    before = (copy / "config.json").read_bytes()
    train(copy, corpus, {"train.learning_rate": 0.5})
    assert (copy / "config.json").read_bytes() == before
    train(copy, corpus, {"train.steps": 61})
    last = json.loads((copy / "config.json").read_text())["history"][-1]
    assert (last["step"], last["changed"]) == (60, {"train.steps": [60, 61]})


def test_a_start_that_saved_nothing_does_not_block_the_next(tmp_path, corpus):
    for name in (".lock", "config.json.0f.partial"):
        (tmp_path / name).touch()
    for k in (1, 2):
        with open_run(tmp_path, tiny({"moe.k": k}), "text_file", corpus, make_mesh("data=1")):
            assert json.loads((tmp_path / "config.json").read_text())["config"]["moe"]["k"] == k
    assert not list(tmp_path.glob("*.partial"))


def test_other_data_is_refused(copy, corpus, tmp_path):
    (tmp_path / "other.txt").write_bytes(corpus.read_bytes().replace(b"cat", b"cot", 1))
    with pytest.raises(moe.UserError, match=r"other data:\n  train: stored .*, given "):
        train(copy, tmp_path / "other.txt")


def test_a_second_trainer_is_refused(copy, corpus):
    with locked(copy / ".lock"), pytest.raises(moe.UserError, match="another process"):
        train(copy, corpus)


def test_a_folder_of_other_files_is_left_alone(tmp_path, corpus):
    (tmp_path / "thesis.tex").write_text("x")
    with pytest.raises(moe.UserError, match="not this run's"):
        train(tmp_path, corpus)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize("checkpoint_every", [1, 100])
def test_divergence_stops_the_run_and_keeps_the_good_checkpoint(copy, corpus, checkpoint_every):
    before = contents(copy / "checkpoints/60")
    settings = {"learning_rate": 1e38, "steps": 99, "keep_checkpoints": 1, "log_every": 50}
    config = tiny().override({"train": settings | {"checkpoint_every": checkpoint_every}})
    with pytest.raises(moe.TrainingError, match="checkpoint of step 60 is kept"):
        moe.train(config, copy, mesh="data=1")
    assert saved_steps(copy)[-1] == 60
    assert contents(copy / "checkpoints/60") == before


def test_adafactor_bfloat16_and_subwords_learn_and_resume_on_another_mesh(tmp_path, corpus):
    settings = {
        "train.optimizer": "adafactor",
        "train.learning_rate": 0.05,
        "train.accumulate": 2,
        "model.dtype": "bfloat16",
        "data.tokenizer": "sentencepiece",
    }
    train(tmp_path, corpus, settings, steps=7)
    train(tmp_path, corpus, settings, mesh="expert=2")
    rows = curve(tmp_path)
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert rows[-1]["eval/loss"] < rows[6]["eval/loss"] - 1


def test_tokens_and_flops_add_up_across_a_stop_that_was_saved_and_not_logged(tmp_path, corpus):
    config = tiny({"train": {"log_every": 4, "checkpoint_every": 6}})
    options = {"problem": "text_file", "data": corpus, "mesh": "data=1"}

    def crash(row):
        if row["step"] == 8:
            raise MemoryError

    with pytest.raises(MemoryError):
        moe.train(config, tmp_path, stop_when=crash, **options)
    run = moe.train(config, tmp_path, stop_when=lambda row: row["step"] >= 12, **options)
    rows = list(moe.runs.read_metrics(tmp_path))
    assert [(row["step"], row["tokens"]) for row in rows] == [(n, n * 128) for n in (1, 4, 8, 12)]
    per_token = moe.models.model_size(run.model, 16)["flops_per_token"]
    assert all(row["flops"] == 3 * per_token * row["tokens"] for row in rows)
    assert all(np.diff([row["seconds"] for row in rows]) > 0) and "mfu" not in rows[-1]
    assert moe.load(tmp_path).step == 12


def test_mfu_is_logged_where_the_peak_is_known(tmp_path, corpus):
    moe.train(
        tiny({"train.peak_flops": 1e9}),
        tmp_path,
        problem="text_file",
        data=corpus,
        mesh="data=1",
        steps=3,
    )
    *_, before, row = moe.runs.read_metrics(tmp_path)
    rate = (row["flops"] - before["flops"]) / (row["seconds"] - before["seconds"])
    assert row["mfu"] == pytest.approx(rate / 1e9)
