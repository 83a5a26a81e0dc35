import jax
import pytest

import moe_transformer as moe
from moe_transformer.core.tasks import Image, Task
from moe_transformer.layers import Layer, Stats
from moe_transformer.layers.moe.layer import MoE
from moe_transformer.models import abstract_model, model_size
from tests.tiny import tiny

LENGTH, WIDTH = 12, 16
MIXING = 4 * LENGTH * WIDTH
"""Each token is multiplied by every other, and then sums them."""


def mix(x):
    return (x @ x.mT) @ x


class Idle(Layer):
    def __call__(self, x, context, state=None):
        return self.work(x, context), state, Stats()

    def work(self, x, context):
        return x


class Mixes(Idle):
    def work(self, x, context):
        return mix(x)


class HoldsAnother(Idle):
    def __init__(self, config, width, rngs):
        self.held = Mixes(config, width, rngs)

    def work(self, x, context):
        return self.held(x, context)[0]


class HoldsExperts(Idle):
    def __init__(self, config, width, rngs):
        self.held = MoE(config, width, rngs)

    def work(self, x, context):
        return self.held(x, context)[0]


class MixesBeforeExperts(HoldsExperts):
    def work(self, x, context):
        return super().work(mix(x), context)


class MixesRows(Idle):
    def work(self, x, context):
        return mix(x.reshape(len(x), context.image_shape[0], -1, WIDTH)).reshape(x.shape)


class NeedsTwoRows(Idle):
    def work(self, x, context):
        first, second = x
        return mix(x) + first * second


class Loops(Idle):
    def work(self, x, context):
        return jax.lax.while_loop(lambda x: x.sum() < 1, mix, x)


class LoopsAndDeclares(Loops):
    def mixing_flops(self, length):
        return 7


@pytest.fixture
def flops(monkeypatch):
    def count(kind, settings=(), tasks=()):
        assert "moe" in moe.register.layer  # This loads the built-in entries first.
        monkeypatch.setitem(moe.register.layer.plug_ins, "mine", kind)
        model = abstract_model(
            tiny({"model.layers": "mine", "moe.router": "top_k", **dict(settings)}), 11, tasks
        )
        return model_size(model, LENGTH)["flops_per_token"]

    return count


@pytest.mark.parametrize(
    ("kind", "without", "extra"),
    [
        (HoldsAnother, Idle, MIXING),
        (MixesBeforeExperts, HoldsExperts, MIXING),
        (LoopsAndDeclares, Idle, 7),
    ],
)
def test_a_plug_ins_mixing_is_counted_once(flops, kind, without, extra):
    assert flops(kind) - flops(without) == extra


def test_a_plug_in_that_needs_an_image_is_traced_on_the_models_own(flops):
    image = {"model.name": "image_transformer"}, [Task(targets=Image((3, 4, 1)))]
    assert flops(MixesRows, *image) - flops(Idle, *image) == 4 * 4 * WIDTH


@pytest.mark.parametrize(("kind", "cause"), [(NeedsTwoRows, "ValueError"), (Loops, "while_loop")])
def test_flops_that_no_trace_shows_are_asked_for(flops, kind, cause):
    with pytest.raises(moe.UserError, match=f"{kind.__name__} cannot be.*{cause}.*mixing_flops"):
        flops(kind)
