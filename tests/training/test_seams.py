"""The residual rule, the optimizer and the source of batches of docs/extending.md."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import moe_transformer as moe
from moe_transformer import register
from moe_transformer.core.sharding import make_mesh
from moe_transformer.layers import Layer, project, weight
from moe_transformer.models import abstract_model, build_model
from moe_transformer.optim import WholeUpdate
from moe_transformer.routing import TopK
from moe_transformer.runs import checkpoint_writer
from moe_transformer.runs.record import read_record
from moe_transformer.training import BatchSource
from moe_transformer.training.trainer import Trainer
from tests.tiny import by_layer, curve, gradients, pack, tiny

BATCH = pack(*([range(1, 1 + n)] for n in range(2, 10)), length=16)
PLAIN = {"model.layers": "ffn*3", "model.dropout": 0, "model.scan_repeats": 2}


@pytest.fixture
def example(monkeypatch):
    """Runs the manual's example that defines a name, and gives what it defined."""
    for registry in (register.residual, register.optimizer):
        monkeypatch.setattr(registry, "plug_ins", dict(registry.plug_ins))
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()

    def run(name):
        (code,) = (
            code for code in re.findall(r"```python\n(.*?)```", page, re.S) if f" {name}(" in code
        )
        exec(code, scope := {"__name__": "example"})
        return scope[name]

    return run


def test_a_residual_rule_carries_its_stream_through_stacked_blocks(example):
    example("Momentum")
    model = build_model(tiny(PLAIN | {"model.residual": "momentum"}), 11)
    model.decoder.ffn_2_residual.kept[...] = jnp.full(16, -1.0)
    context, x = model.context(BATCH, None), np.random.default_rng(0).normal(size=(8, 16, 16))

    @jax.jit
    def by_hand(stack, x):
        velocity = 0
        for number, kept in enumerate((0.5, 0.5, -1)):
            normed = getattr(stack, f"ffn_{number}_pre").norm(x)
            velocity = kept * velocity + getattr(stack, f"ffn_{number}")(normed, context)[0]
            x += velocity
        return x

    found = jax.jit(lambda stack, x: stack(x, context)[0])(model.decoder, x)
    np.testing.assert_allclose(found, by_hand(model.decoder, x), atol=1e-4)


def test_a_rule_that_keeps_its_place_is_not_taken_for_a_repeat(example, monkeypatch):
    class Placed(example("Momentum")):
        def __init__(self, config, width, rngs, place):
            super().__init__(config, width, rngs, place)
            self.block = place.block

    monkeypatch.setitem(register.residual.plug_ins, "placed", Placed)
    decoder = abstract_model(tiny(PLAIN | {"model.residual": "placed"}), 11).decoder
    assert decoder.ffn_2_residual.block == 2


def test_a_wrapper_chooses_its_inner_width(monkeypatch):
    class Bottleneck(Layer):
        wraps = True

        def __init__(self, config, width, rngs):
            self.inner_width, self.w = 4, weight(rngs, (width, 4), ("width", None))

        def __call__(self, x, context, state=None):
            y, state, stats = self.inner(project(x, self.w), context, state)
            return project(y, self.w, transposed=True), state, stats

    monkeypatch.setitem(register.layer.plug_ins, "bottleneck", Bottleneck)
    model = abstract_model(tiny({"model.layers": "bottleneck(moe)"}), 11)
    assert model.decoder.bottleneck_0.inner.moe_0.w_in.shape == (4, 4, 16)
    assert jax.eval_shape(lambda model: model(BATCH)[0], model).shape == (8, 16, 16)


def test_a_whole_update_is_given_each_layers_own_rate_and_decay(example):
    example("lion")
    settings = {"train.optimizer": "lion", "train.warmup_steps": 0, "rules.learning_rate.ffn_1/": 3}
    trainer = Trainer(tiny(PLAIN | settings), 11, make_mesh("data=1"))
    grads = trainer.paths.unstack(gradients(trainer, BATCH)[0], list)
    before = by_layer(trainer, state := trainer.init()).params
    for path, after in by_layer(trainer, trainer.step(state, BATCH, 0)[0]).params.items():
        rate, decay = 0.03 if "ffn_1/" in path else 0.01, 0.1 * (after.ndim > 1)
        right = before[path] - rate * (np.sign(grads[path]) + decay * before[path])
        assert np.isclose(after, right, atol=1e-6).mean() > 0.99, path


def test_an_optimizers_state_is_sharded_whatever_its_shape(monkeypatch):
    def init(w):
        return (
            {"left": jnp.zeros((*w.shape[:-1], w.shape[-2])), "rows": w.sum(-1)}
            if w.ndim > 1
            else {}
        )

    shampoo = WholeUpdate(lambda *_: optax.identity()._replace(init=init))
    monkeypatch.setitem(register.optimizer.plug_ins, "shampoo", lambda _: shampoo)
    settings = {"model.layers": "moe*5", "moe.hidden_sizes": 32, "train.optimizer": "shampoo"}
    layout = Trainer(tiny(settings), 11, make_mesh("expert=2,fsdp=2")).layout
    state = layout.optimizer["direction"]["decoder/moe_0/w_in"]
    assert state["left"].sharding.shard_shape(state["left"].shape) == (5, 2, 8, 16)
    assert state["rows"].sharding.shard_shape(state["rows"].shape) == (5, 2, 8)


def by_depth(path):
    return optax.scale(0.5 if "ffn_1/" in path else 1.0)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ("muon", "scan_repeats"),
        (WholeUpdate(lambda path, *_: by_depth(path)), "scan_repeats"),
        (
            optax.stateless(lambda u, _: {p: by_depth(p).update(u[p], ())[0] for p in u}),
            "scan_repeats",
        ),
        (
            WholeUpdate(lambda _, rate, __: optax.inject_hyperparams(optax.sgd)(rate)),
            "in its state",
        ),
    ],
)
def test_an_optimizer_that_would_be_applied_wrongly_is_refused(optimizer, message, monkeypatch):
    monkeypatch.setitem(register.optimizer.plug_ins, "mine", lambda _: optimizer)
    name = "muon" if optimizer == "muon" else "mine"
    config = tiny(PLAIN | {"train.optimizer": name, "train.muon_matrices": "ffn_1/"})
    with pytest.raises(moe.UserError, match=message):
        Trainer(config, 11, make_mesh("data=1"))


def test_layers_that_a_body_gives_other_attributes_are_not_taken_for_repeats(monkeypatch):
    class Body(register.model["attention_lm_moe"]):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.decoder.ffn_2.gain = 3

    monkeypatch.setitem(register.model.plug_ins, "body", Body)
    decoder = abstract_model(tiny(PLAIN | {"model.name": "body"}), 11).decoder
    assert decoder.ffn_2.gain == 3 and not hasattr(decoder.ffn_1, "gain")


def test_mistakes_in_a_rule_are_named(example, monkeypatch):
    momentum = example("Momentum")

    class Widens(momentum):
        def write(self, stream, y, context):
            return stream[0], y[..., None]

    class Bare(momentum):
        def __init__(self, config, width, rngs, place):
            self.block = jnp.asarray(place.block) + 1

    for rule, message in ((Widens, r"Widens\.write must keep"), (Bare, "block is a bare array")):
        monkeypatch.setitem(register.residual.plug_ins, "mine", rule)
        with pytest.raises(moe.UserError, match=message):
            model = abstract_model(tiny(PLAIN | {"model.residual": "mine"}), 11)
            jax.eval_shape(lambda model: model(BATCH), model)


def test_a_run_on_its_own_samples_resumes_exactly_and_only_with_them(example, tmp_path, corpus):
    source, config = example("OwnSamples")(), tiny(PLAIN | {"train.eval_batches": 1})

    def train(name, steps, batches=source):
        options = {"problem": "text_file", "data": corpus, "mesh": "data=1"}
        moe.train(config, tmp_path / name, steps=steps, batches=batches, **options)
        return [row["train/loss"] for row in curve(tmp_path / name)]

    train("stopped", 2)
    assert train("stopped", 4) == train("whole", 4)
    with pytest.raises(moe.UserError, match="stored OwnSamples, given the problem's"):
        train("stopped", 5, None)

    class Short(BatchSource):
        def batch(self, rows, run):
            return jax.tree.map(lambda array: array[:3], BATCH)

    with pytest.raises(moe.UserError, match="must have the rows"):
        train("short", 1, Short())


def test_a_run_knows_whether_a_name_was_the_built_ins(trained, tmp_path, corpus, monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("noisy_top_k", "silu"):  # The run's activation is no router.
            patch.setitem(
                register.router.plug_ins, name, type("Mine", (TopK,), {"__module__": __name__})
            )
        with pytest.raises(moe.UserError, match="uses the built-in router noisy_top_k"):
            moe.load(trained.directory)
        config = tiny({"train.eval_batches": 1})
        moe.train(config, tmp_path, problem="text_file", data=corpus, steps=1, mesh="data=1")
        assert read_record(tmp_path).replaced_built_ins == ["router noisy_top_k"]
    with pytest.raises(moe.UserError, match="needs a plug-in's router noisy_top_k"):
        moe.load(tmp_path)


def test_adapters_merge_into_a_matrix_that_is_stored_at_another_scale(tmp_path, corpus):
    settings = {"model.parametrization": "unit", "lora.rank": 2, "train.eval_batches": 1}
    options = {"problem": "text_file", "data": corpus, "steps": 3, "mesh": "data=1"}
    run = moe.train(tiny(PLAIN | settings | {"train.warmup_steps": 0}), tmp_path / "run", **options)
    moe.fork(tmp_path / "run", tmp_path / "merged", settings={"lora.rank": 0})
    merged = moe.load(tmp_path / "merged", mesh="data=1").model.decoder.ffn_1.w_in[...]
    adapted = run.model.decoder.ffn_1.w_in
    assert np.abs(adapted[...] - adapted.base[...]).max() > 1e-3
    np.testing.assert_allclose(merged, adapted[...], atol=1e-6)


def test_an_exchange_in_uneven_chunks_beside_a_shared_expert_gives_the_same_gradients():
    """With no slack, the buffers overflow."""
    settings = {"model.layers": "moe", "moe.shared_size": 16, "moe.exchange_slack": 1}
    chunked, plain = (
        gradients(Trainer(tiny(settings | {"moe.exchange_chunks": 3}), 11, make_mesh(mesh)), BATCH)[
            0
        ]
        for mesh in ("expert=2,tensor=2", "data=1")
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), chunked, plain)


def test_adapters_on_packed_experts_train_where_tokens_travel():
    settings = {"model.layers": "moe", "model.hidden_size": 32, "moe.hidden_sizes": 32}
    settings |= {"lora.rank": 2, "rules.dtype.moe_0/w_": "int8", "moe.exchange_slack": 1}
    spread, plain = (
        gradients(Trainer(tiny(settings), 11, make_mesh(mesh)), BATCH)[0]
        for mesh in ("expert=2", "data=1")
    )
    assert plain["decoder/moe_0/w_in/lora_b"].any()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), spread, plain)


def test_a_gpu_saves_through_no_pinned_memory(monkeypatch):
    """Orbax would, there, and XLA has only 64 GB of it."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert checkpoint_writer._handler()._handler_impl._enable_pinned_host_transfer is False
