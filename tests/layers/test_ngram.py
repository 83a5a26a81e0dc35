import itertools

import numpy as np
import pytest
from flax import nnx

from moe_transformer import Experiment, register
from moe_transformer.core.parameters import active_size
from moe_transformer.layers import Context, Layer, Stats
from moe_transformer.models import abstract_model, model_size
from tests.tiny import pack, tiny


def test_tokens_share_a_row_just_if_they_end_the_same_ngram_of_a_document():
    config = Experiment({"ngram": {"order": 3, "heads": 2, "rows": 2**20, "size": 1}})
    layer, documents = register.layer["ngram"](config, 4, nnx.Rngs(0)), [[0, 1, 2, 1, 2], [2, 1, 2]]
    batch = pack([*documents, [0, 0, 0, 1]], length=12)
    context = Context(**{name: batch[name] for name in ("tokens", "positions", "segments")})
    (rows,), _ = layer.rows(context, np.zeros((1, 2), "u4"))
    assert (rows // 2**20 == np.arange(4)).all()
    assert (rows[:, 0] % 2**20 != rows[:, 1] % 2**20).all()
    for table, n in enumerate([2, 2, 3, 3]):
        grams = [d[: i + 1][-n:] for d in [*documents, [0, 0, 0, 1]] for i in range(len(d))]
        for a, b in itertools.combinations(range(12), 2):
            assert (rows[a, table] == rows[b, table]) == (grams[a] == grams[b])
    assert active_size(layer.table) == pytest.approx(4)


class Looks(Layer):
    def __init__(self, config, width, rngs):
        self.table = nnx.Embed(1000, width, rngs=rngs)

    def __call__(self, x, context, state=None):
        return self.table(context.tokens), state, Stats()


def test_a_table_of_ones_own_is_active_by_one_row_and_costs_no_flops(monkeypatch):
    monkeypatch.setitem(register.layer.plug_ins, "looks", Looks)
    one, two = (
        model_size(abstract_model(tiny({"model": {"layers": s, "preprocess": "none"}}), 11), 16)
        for s in ("looks", "looks*2")
    )
    grown = [two[key] - one[key] for key in ("params_total", "params_active", "flops_per_token")]
    assert grown == [16_000, 16, 0]
