import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from flax import nnx

from moe_transformer import Experiment, UserError, register
from moe_transformer.core.parameters import arrays
from moe_transformer.data import Task, Text
from moe_transformer.models import abstract_model
from tests.reference.vectors import layer, whole
from tests.tiny import tiny

close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
X = np.random.default_rng(0).standard_normal((2, 5, 8), np.float32)


def fresh(name, **settings):
    return register.layer[name](Experiment({name: {"hidden_size": 4, **settings}}), 8, nnx.Rngs(0))


def dense(weights):
    return layer("ffn", 8, {"ffn.hidden_size": 4}, weights)(X, whole(X))[0]


def test_blocks_are_a_block_diagonal_matrix():
    ffn = fresh("ffn", blocks=2)
    weights = {path: scipy.linalg.block_diag(*w) for path, w in arrays(ffn).items()}
    close(ffn(X, whole(X))[0], dense(weights))


def test_each_task_has_its_own_projections():
    ffn, tasks = fresh("ffn", tasks=3), np.array([[2] * 5, [0, 0, 2, 2, 2]])
    each = np.stack([dense({path: w[t] for path, w in arrays(ffn).items()}) for t in range(3)])
    close(ffn(X, whole(X, tasks=tasks))[0], np.take_along_axis(each, tasks[None, ..., None], 0)[0])
    with pytest.raises(UserError, match="ffn_0 has weights for 2 tasks, and the problem has 3"):
        parts = [Task(Text(), name=name) for name in "abc"]
        abstract_model(tiny({"model.layers": "ffn[tasks=2]"}), 8, parts)


def test_a_bidirectional_rnn_reads_each_document_from_both_of_its_ends():
    rnn = fresh("rnn", bidirectional=True)
    w = {path: np.asarray(a) for path, a in arrays(rnn).items()}

    def states(side, xs):
        h = np.zeros(4)
        for x in xs:
            yield (h := np.tanh(x @ w[f"{side}/input/w"] + h @ w[f"{side}/w_h"]))

    segments = jnp.array([[1, 1, 2, 2, 0], [1, 1, 1, 0, 0]])
    y = rnn(X, whole(X, causal=False).replace(segments=segments))[0]
    for place in (np.s_[0, :2], np.s_[0, 2:4], np.s_[1, :3]):
        both = list(states("forward", X[place])), list(states("backward", X[place][::-1]))[::-1]
        close(y[place], np.concatenate(both, -1) @ w["w_out"])


@pytest.mark.parametrize("name", ["ffn", "lstm"])
def test_dropout_acts_in_training_and_anneals_to_nothing(name):
    module = fresh(name, dropout=0.5)
    context = whole(X, train=True, key=jax.random.key(0))
    quiet = module(X, whole(X))[0]
    assert not np.allclose(module(X, context)[0], quiet)
    close(module(X, context.replace(dropout_scale=jnp.float32(0)))[0], quiet)
