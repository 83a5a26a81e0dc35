"""Each body trains, evaluates, shards, resumes and decodes through the same functions."""

import json
import re
import shutil

import jax
import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.cli import main
from moe_transformer.core.config import flatten
from moe_transformer.core.sharding import make_mesh
from moe_transformer.data import Task, Text
from moe_transformer.data.packing import Rows
from moe_transformer.decoding.cached import predict
from moe_transformer.models.model import resolve
from moe_transformer.runs import read_metrics
from moe_transformer.training.trainer import Trainer
from tests.bodies import BODIES, SIDES, WORDS, body_config, decoded, orders, picture, train_body
from tests.programs import RUN_TIME


def test_every_body_is_tested_here():
    assert set(BODIES) == set(moe.register.model)


@pytest.mark.parametrize("name", ["attention_lm_moe", "aligned", "transformer_moe"])
def test_a_text_body_learns_its_pairs_and_scores_them_as_evaluation_does(bodies, name):
    run = moe.load(bodies(name).directory, mesh="data=1")
    scores = moe.evaluate(run, beam=2)
    assert scores["exact_match"] == scores["accuracy"] == 1
    ends = 0 if name == "aligned" else len(WORDS)  # The inputs are never targets.
    assert scores["tokens"] == len("".join(WORDS)) + ends
    assert moe.generate(run, ["cab", " ", "c"]) == ["CAB", "", "C"]
    # Evaluation packs the pairs, and scoring gives each a row.
    each = list(moe.score(run, [(word, word.upper()) for word in WORDS]))
    total = -sum(score.log_prob for score in each)
    assert total == pytest.approx(scores["loss"] * scores["tokens"], rel=1e-3)


def test_one_multimodel_learns_three_problems_and_reports_each(bodies):
    run = moe.load(bodies("multimodel").directory, mesh="data=1")
    scores = moe.evaluate(run, beam=1)
    assert (
        scores["shout/exact_match"] == scores["lengths/accuracy"] == scores["sides/accuracy"] == 1
    )
    assert moe.generate(run, map(picture, SIDES), task="sides") == list(SIDES)
    assert moe.generate(run, ["c", "cab"], task="lengths") == ["short", "long"]
    rows = list(read_metrics(run.directory))
    steps = [sum(f"train/{part}/loss" in row for row in rows) for part in ("shout", "sides")]
    assert steps == [120, 60]
    with pytest.raises(moe.UserError, match="--task: shout, lengths, sides"):
        moe.generate(run, ["c"])


def test_images_are_drawn_by_class_in_block_order_and_completed(bodies):
    run = bodies("image_transformer")
    scores = moe.evaluate(run)
    assert scores["bits_per_dim"] == pytest.approx(scores["loss"] / np.log(2))
    np.testing.assert_array_equal(
        moe.generate(run, SIDES, temperature=0), [picture(side) for side in SIDES]
    )
    given = np.arange(1, 17, dtype=np.uint8).reshape(4, 4, 1)
    (done,) = moe.generate(run, ["top"], complete=given, keep=0.25)
    kept = np.zeros((4, 4, 1), bool)
    kept[:2, :2] = True
    np.testing.assert_array_equal(done == given, kept)


@pytest.mark.parametrize("name", [name for name in BODIES if name != "attention_lm_moe"])
@pytest.mark.slow
def test_a_run_resumes_on_a_mesh_of_every_axis_with_the_same_losses(bodies, name, tmp_path):
    run = bodies(name)
    last = run.step - 60
    shutil.copytree(run.directory, tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "checkpoints" / str(run.step))
    mesh = "fsdp=2,expert=2,context=2" if name != "transformer_moe" else "tensor=2,data=2,expert=2"
    train_body(name, tmp_path / "run", mesh, steps=last + 4)

    def losses(folder):
        rows = {row["step"]: row for row in read_metrics(folder)}
        return [[rows[last + i][f"train/{k}"] for k in ("loss", "grad_norm")] for i in range(1, 5)]

    np.testing.assert_allclose(losses(tmp_path / "run"), losses(run.directory), rtol=2e-3)


def test_a_beam_is_blind_to_its_companions_and_to_the_mesh(bodies):
    run, prompts = bodies("transformer_moe"), ["bb", "cabbac", "a", "ccab"]
    early = moe.load(run.directory, step=60, mesh="data=1")
    together = moe.generate(early, prompts, beam=3, batch_size=4)
    assert len(set(together)) > 1
    assert moe.generate(early, prompts, beam=3, batch_size=1) == together
    spread = moe.load(run.directory, step=60, mesh="expert=2,tensor=2")
    assert moe.generate(spread, prompts, beam=3) == together


@pytest.mark.parametrize(
    ("name", "problem", "settings", "message"),
    [
        ("aligned", "draw", {}, "aligned does not fit the problem draw.*image_transformer"),
        ("transformer_moe", "python_stdlib", {}, "nothing to text.*attention_lm_moe"),
        ("transformer_moe", "several", {}, "has the part lengths, text to label"),
        ("transformer_moe", "shout", {"model.layers": "global"}, "needs a layer that reads"),
        ("transformer_moe", "shout", {"model.encoder_layers": None}, "needs model.encoder_layers"),
        ("aligned", "shout", {"model.layers": "cross"}, "has no encoder"),
        ("attention_lm_moe", "python_stdlib", {"attention_lm.inputs": "aligned"}, "with inputs"),
        ("aligned", "shout", {"train.seq_len": 1}, "longer than train.seq_len"),
    ],
)
def test_a_body_and_a_problem_that_do_not_fit_are_refused(
    name, problem, settings, message, tmp_path
):
    config = body_config(name).override(settings)
    with pytest.raises(moe.UserError, match=message):
        moe.train(config, tmp_path / "run", problem=problem, mesh="data=1")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "looks_ahead"),
    [
        ({}, True),
        ({"aligned.mask_right": True}, False),
        ({"model.name": "attention_lm_moe", "attention_lm.inputs": "aligned"}, True),
    ],
)
def test_an_aligned_output_sees_later_inputs_unless_masked(settings, looks_ahead):
    config = body_config("aligned").override(settings)
    model = moe.models.build_model(config, 16)
    rows = Rows(config, model.tasks[0], 0, 4)
    batch = rows.collate([[rows.piece(np.array(ids))] for ids in ([1, 2, 3], [1, 2, 4])])
    first, second = jax.jit(lambda model: model(batch)[0])(model)
    assert np.allclose(first[:2], second[:2], atol=1e-6) != looks_ahead


@pytest.mark.parametrize("name", ["attention_lm_moe", "aligned", "transformer_moe"])
def test_a_body_tells_two_tasks_of_one_kind_apart(name):
    config, tasks = body_config(name), [Task(Text(), name=part) for part in "ab"]
    rows = Rows(config, tasks[0], 0, 4)
    batch = rows.collate([[rows.piece(np.array([1]), np.array([2]))]])
    model = moe.models.build_model(config, 16, tasks=tasks)
    first, second = jax.jit(lambda m: [m(batch | {"task": task})[0] for task in tasks])(model)
    assert not np.allclose(first[0, 0], second[0, 0], atol=1e-3)


def test_an_answer_that_runs_out_of_room_is_reported(bodies, monkeypatch):
    warnings = []
    monkeypatch.setattr(moe.decoding.generation._log, "warning", warnings.append)
    run = moe.load(
        bodies("attention_lm_moe").directory, settings={"train.seq_len": 5}, mesh="data=1"
    )
    assert moe.generate(run, ["c", "cab"]) == ["C", "CA"]
    assert warnings == ["the answer to prompt 2 is cut short by train.seq_len."]


def two_deep(name):
    model = moe.hparams(name).model
    strings = {key: getattr(model, key) for key in ("layers", "encoder_layers")}
    shallow = {key: text and re.sub(r"\*\s*\d+", "*2", text) for key, text in strings.items()}
    return moe.hparams(name).override({"model": shallow | {"scan_repeats": 2}})


def one_set_of_each_architecture():
    """Sets are alike if only their numbers differ, short of turning something on or off."""

    def kind(value):
        if isinstance(value, int | float):
            return value if value in (0, 1) else "number"
        return len(value) if isinstance(value, list) else value

    found = {}
    for name in moe.register.hparams:
        settings = flatten(resolve(two_deep(name)).to_dict()).items()
        found.setdefault(
            repr([(k, kind(v)) for k, v in settings if not RUN_TIME.fullmatch(k)]), name
        )
    return list(found.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", one_set_of_each_architecture())
def test_each_architecture_traces_a_training_step_and_a_decode_step(name):
    config = two_deep(name)
    trainer = Trainer(config, config.data.expected_vocab_size(), make_mesh("data=1"))
    _, batches, _ = arguments = trainer.abstract_arguments()
    _, stats = jax.eval_shape(trainer.pure.train_step, *arguments)
    assert stats.means["loss"].shape == ()

    model = trainer.pure.model
    prompts = jax.eval_shape(lambda b: jax.tree.map(lambda a: a[0, :1], b), batches)
    length = prompts["tokens"].shape[1]
    if model.wiring(config) == "aligned":
        _, sampler, seeds, *_ = orders(1)
        assert predict.eval_shape(model, prompts, seeds[:, :3], sampler).shape == (1, length)
    else:
        assert len(jax.eval_shape(lambda *a: decoded(*a, length), model, prompts)) == 1


def test_the_command_line_draws_reads_and_scores(bodies, tmp_path, capsys):
    def lines(command, name, *arguments, code=0):
        with pytest.raises(SystemExit) as stop:
            main([command, f"--run-dir={bodies(name).directory}", "--mesh=data=1", *arguments])
        out, err = capsys.readouterr()
        assert stop.value.code == code, err
        return (err if code else out).splitlines()

    (tmp_path / "00000.png").write_text("not ours")
    options = "--prompt=top", "--samples=2", "--temperature=0", f"--out={tmp_path}"
    drawn = lines("decode", "image_transformer", *options)
    assert drawn == [str(tmp_path / "00001.png"), str(tmp_path / "00002.png")]
    assert lines("decode", "multimodel", "--task=sides", f"--prompt={drawn[0]}") == ["top"]

    (source := tmp_path / "source.txt").write_text("cab\n\nab\n")
    assert lines("decode", "transformer_moe", "--beam=2", f"--from-file={source}") == [
        "CAB",
        "",
        "AB",
    ]
    (targets := tmp_path / "targets.txt").write_text("CAB\nA\nCAB\n\n")
    files = f"--from-file={source}", f"--targets={targets}"
    right, _, wrong = map(json.loads, lines("score", "transformer_moe", "--json", *files))
    assert right["log_prob"] > -0.5 > -2 > wrong["log_prob"] and right["tokens"] == 4
    targets.write_text("CAB\nA\n")
    assert "source.txt has a line 3" in lines("score", "transformer_moe", *files, code=2)[-1]
