"""DPO and GRPO against TRL's, on a tiny MoE. `scripts/test --peers` runs it."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from flax import nnx

import moe_transformer as moe
from moe_transformer import register
from moe_transformer.core.parameters import arrays, with_arrays
from moe_transformer.runs import read_metrics
from moe_transformer.training.objectives import build_objective
from moe_transformer.training.post_training.rollouts import advantages
from tests.interop.stored import MODELS

trl = pytest.importorskip("trl", reason="scripts/test --peers runs this")
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ' ' + m.content + eos_token + '\\n' }}{% endfor %}"
    "{{ 'a' if add_generation_prompt }}"
)
TRIPLES = [
    ("the cat", " sat on a mat", " ran"),
    ("a", " dog", " mat and a cat"),
    ("the dog ran on", " a mat.", " the cat."),
    ("the ca", "t", "n"),
    ("on", " a mat", " a mat"),
]
RATE = 0.1
NO_EXTRAS = {"use_cpu": True, "bf16": False, "report_to": [], "router_aux_loss_coef": 0.0}
OURS = {"moe.losses": {"balance": 0, "z": 0}, "train.seq_len": 40, "model.dtype": "float32"}


def said(role, text):
    return [{"role": role, "content": text.strip()}]


FORMS = {
    "texts": lambda p, c, r: {"prompt": p, "chosen": c, "rejected": r},
    "whole texts": lambda p, c, r: {"chosen": p + c, "rejected": p + r},
    "messages": lambda p, c, r: {
        "prompt": said("user", p),
        "chosen": said("assistant", c),
        "rejected": said("assistant", r),
    },
}


def their_model(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


@pytest.fixture(scope="module", params=["qwen3_moe", "mixtral"])
def folder(request, tmp_path_factory):
    """Has the model as `theirs`, and its import as `ours`."""
    import transformers

    folder = tmp_path_factory.mktemp("trl")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS / request.param)
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.eos_token
    tokenizer.save_pretrained(folder / "theirs")
    their_model(MODELS / request.param).save_pretrained(folder / "theirs")
    moe.import_hf(folder / "theirs", folder / "ours")
    return folder


def assert_same_gradients(run, model, folder, out):
    """Both have taken steps of SGD at RATE from the model in `folder`."""
    moe.export_hf(run, out)
    ours, before = (their_model(each).state_dict() for each in (out, folder / "theirs"))
    for name, theirs in model.state_dict().items():
        wanted, found = (((before[name] - a) / RATE).numpy() for a in (theirs, ours[name]))
        assert np.abs(wanted).max() > 1e-4, name
        np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("form", FORMS)
def test_three_steps_of_dpo(folder, tmp_path, form):
    import datasets

    rows = [FORMS[form](*triple) for triple in TRIPLES[: 4 if form == "whole texts" else 5]]
    (tmp_path / "data").mkdir()
    for split in ("train", "validation"):
        (tmp_path / f"data/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = moe.load(folder / "ours").config.override(OURS)
    dataset = register.problem["preference"](config, tmp_path / "data").prepare(
        moe.load(folder / "ours").tokenizer
    )
    packed = round(1 / dataset.epochs(1, 40))  # A step has every pair, in rows of one or more.
    train = {"objective": "dpo", "optimizer": "sgd", "beta1": 0, "weight_decay": 0, "clip_norm": 0}
    train |= {"steps": 3, "warmup_steps": 0, "learning_rate": RATE, "schedule": "piecewise"}
    train |= {"batch_size": packed, "accumulate": packed, "log_every": 1}
    settings = OURS | {f"train.{key}": value for key, value in train.items()}
    moe.fork(
        folder / "ours",
        tmp_path / "run",
        problem="preference",
        data=tmp_path / "data",
        settings=settings,
    )
    run = moe.train(moe.load(tmp_path / "run").config, tmp_path / "run", mesh="data=1")

    arguments = trl.DPOConfig(
        tmp_path / "trl",
        max_steps=3,
        per_device_train_batch_size=len(rows),
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        **NO_EXTRAS,
    )
    trainer = trl.DPOTrainer(
        their_model(folder / "theirs"),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
    )
    trainer.train()
    for ours, theirs in zip(
        read_metrics(run.directory), trainer.state.log_history[:3], strict=True
    ):
        assert ours["train/loss"] == pytest.approx(theirs["loss"], abs=1e-4)
        assert ours["train/margin"] == pytest.approx(theirs["rewards/margins"], abs=1e-4)
    assert_same_gradients(run, trainer.model, folder, tmp_path / "exported")


@pytest.mark.parametrize("kl_weight", [0, 0.3])
def test_grpo_on_fixed_rollouts(folder, tmp_path, kl_weight):
    """The rollouts' and the reference's probabilities are off, so some tokens are clipped."""
    import datasets
    import torch

    grpo = {
        "train.objective": "grpo",
        "grpo": {"kl_weight": kl_weight, "temperature": 0.8, "max_new_tokens": 7},
    }
    run, rng = moe.load(folder / "ours", settings=OURS, mesh="data=1"), np.random.default_rng(0)
    prompts = [moe.Request(prompt, max_new_tokens=n) for prompt, n in (("the cat", 7), ("a", 4))]
    samples = moe.sample(run, prompts, count=4, temperature=0.8)
    samples = [
        dataclasses.replace(s, log_probs=s.log_probs + rng.normal(0, 0.3, len(s.log_probs)))
        for s in samples
    ]
    batch, gains = moe.make_batch(run, samples), advantages(rng.normal(size=(2, 4))).ravel()
    batch["advantages"] = gains[:, None] * batch["weights"]
    params, objective = arrays(run.model, nnx.Param), build_objective(run.config.override(grpo))
    objective.given = {path: 0.95 * array for path, array in params.items()}

    def with_params(params):
        return with_arrays(run.model, arrays(run.model) | params)

    step = jax.value_and_grad(
        lambda params: objective(with_params(params), batch, None), has_aux=True
    )
    (loss, stats), grads = jax.jit(step)(params)
    stepped = with_params(jax.tree.map(lambda a, g: a - RATE * g, params, grads))

    def padded(rows, side="right"):
        return torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, padding_side=side)

    trainer = trl.GRPOTrainer(
        model := their_model(folder / "theirs"),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=trl.GRPOConfig(
            tmp_path / "trl", num_generations=4, beta=kl_weight, temperature=0.8, **NO_EXTRAS
        ),
        train_dataset=datasets.Dataset.from_list([{"prompt": "a"}]),
    )
    inputs = {
        "prompt_ids": padded([s.prompt_ids for s in samples], "left").long(),
        "prompt_mask": padded([[1] * len(s.prompt_ids) for s in samples], "left"),
        "completion_ids": padded([s.token_ids for s in samples]).long(),
        "completion_mask": padded([[1] * len(s.token_ids) for s in samples]),
        "old_per_token_logps": padded([s.log_probs for s in samples]).float(),
        "advantages": torch.tensor(gains).float(),
        "num_items_in_batch": torch.tensor(batch["weights"].sum()),
    }
    ids, mask = (
        torch.cat([inputs[f"prompt_{n}"], inputs[f"completion_{n}"]], 1) for n in ("ids", "mask")
    )
    with torch.no_grad():
        for array in (reference := their_model(folder / "theirs")).parameters():
            array *= 0.95
        logits = reference(ids, mask).logits[:, inputs["prompt_ids"].shape[1] - 1 : -1] / 0.8
        inputs["ref_per_token_logps"] = logits.log_softmax(-1).gather(
            -1, inputs["completion_ids"][..., None]
        )[..., 0]
    model.train()
    trainer.current_gradient_accumulation_steps = 1
    (wanted := trainer._compute_loss(model, inputs)).backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    assert float(loss) == pytest.approx(wanted.item(), abs=1e-4) and stats.means["clipped"] > 0.05
    assert_same_gradients(dataclasses.replace(run, model=stepped), model, folder, tmp_path / "out")
