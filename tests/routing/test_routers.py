import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_transformer import Experiment, register
from moe_transformer.core.parameters import arrays, with_arrays
from moe_transformer.routing import Routing
from tests.reference.vectors import whole

X = jax.random.normal(jax.random.key(0), (1, 301, 8))


def moe(**settings):
    return register.layer["moe"](
        Experiment({"moe": {"hidden_sizes": 8} | settings}), 8, nnx.Rngs(0)
    )


def test_top_k_gates_are_the_largest_probabilities():
    router = moe(k=3).router
    p = np.exp(np.asarray(X) @ np.asarray(router.w_logits[...]))
    routing = router(X, whole(X))
    np.testing.assert_array_equal(routing.expert_ids, np.argsort(-p)[..., :3])
    top = np.sort(p)[..., :-4:-1]
    np.testing.assert_allclose(routing.gates, top / top.sum(-1, keepdims=True), rtol=1e-5)


def test_another_k_keeps_the_scale_that_the_gates_were_trained_at():
    def total(trained, k):
        router = with_arrays(moe(k=k), arrays(moe(k=trained))).router
        return router(X, whole(X)).gates.sum(-1)

    np.testing.assert_allclose(total(trained=2, k=1), 1, rtol=1e-6)
    assert total(trained=1, k=2).max() < 0.9


def test_top_1_learns_from_the_task_loss():
    grads = jax.jit(jax.grad(lambda layer: (layer(X, whole(X))[0] ** 2).mean()))(moe(k=1))
    assert np.abs(grads.router.w_logits[...]).max() > 1e-4


@pytest.mark.parametrize("router", ["top_k", "noisy_top_k"])
def test_counts_are_exact_and_routing_float32_under_bfloat16(router):
    x = X.astype(jnp.bfloat16)
    layer = moe(router=router, num_experts=2)
    (y, _, stats), (_, _, exact) = (layer(a, whole(x)) for a in (x, x.astype(jnp.float32)))
    assert y.dtype == jnp.bfloat16
    assert stats.counts["experts"].tolist() == [301, 301]
    assert stats.losses == exact.losses


def test_balance_is_1_when_even_and_e_when_collapsed():
    def loss(name, logits):
        routing = Routing(logits.argmax(-1)[..., None], jnp.ones((1, 4, 1)), logits)
        return float(register.balance_loss[name](routing, whole(logits)))

    even, collapsed = 20 * jnp.eye(4)[None], 20 * jnp.eye(4)[None, jnp.zeros(4, int)]
    assert (loss("balance", even), loss("balance", collapsed)) == pytest.approx((1, 4))
    assert loss("z", even) == pytest.approx(400)


@pytest.mark.parametrize("router", ["top_k", "noisy_top_k"])
def test_a_batch_of_padding_has_no_loss_and_no_gradient(router):
    context = whole(X, train=True, key=jax.random.key(0))
    context = context.replace(segments=0 * context.segments)
    loss = jax.value_and_grad(lambda layer: sum(layer(X, context)[2].losses.values()))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(jax.jit(loss)(moe(router=router))))
