import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_transformer as moe
from moe_transformer import register
from moe_transformer.core.context import Context
from moe_transformer.models import build_model
from moe_transformer.models.replay import choices_in, replaying
from moe_transformer.routing import LinearRouter, Routing
from moe_transformer.routing.replay import NOT_ROUTED, changed_share, replayed
from tests.tiny import pack, tiny

CAUSAL = sorted(set(register.router) & set(register.router.built_ins) - {"expert_choice"})
CONTEXT = Context(
    positions=np.arange(40)[None], segments=np.ones((1, 40), int), tokens=np.arange(40)[None]
)


class Mine(LinearRouter):
    def __call__(self, x, context):
        top, ids = jax.lax.top_k(logits := self.logits(x), self.k)
        return Routing(ids, 3 * jax.nn.softmax(top), logits)


def softmax_of(logits, ids):
    return np.take_along_axis(jax.nn.softmax(logits), ids, -1)


def shares(scores):
    return scores / scores.sum(-1, keepdims=True)


def sigmoid_shares(logits, ids):
    return shares(np.take_along_axis(jax.nn.sigmoid(logits), ids, -1))


GATES = {
    "switch": softmax_of,
    "sinkhorn": softmax_of,
    "top_p": softmax_of,
    "sigmoid": sigmoid_shares,
    "quantile": sigmoid_shares,
    "relu": lambda logits, ids: np.take_along_axis(logits, ids, -1).clip(0),
    "mine": lambda logits, ids: 3 * shares(softmax_of(logits, ids)),
}


@pytest.mark.parametrize("name", [*CAUSAL, "mine"])
def test_any_router_gates_the_replayed_experts_by_its_own_rule_and_learns(name):
    router = (Mine if name == "mine" else register.router[name])(tiny(), 16, 6, 2, nnx.Rngs(0))
    then, now = 3 * np.random.default_rng(0).normal(size=(2, 1, 40, 16)).astype(np.float32)

    @nnx.jit
    def run(router):
        ids = router(then, CONTEXT.replace(tokens=CONTEXT.tokens + 50)).expert_ids

        def first_gates(router):
            routing = replayed(router, own := router(now, CONTEXT), ids)
            return routing.gates[..., 0].sum(), (own, routing)

        return ids, *nnx.grad(first_gates, has_aux=True)(router)

    ids, grads, (own, routing) = jax.device_get(run(router))
    assert (np.sort(routing.expert_ids) == np.sort(ids)).all()
    assert (np.sort(own.expert_ids) != np.sort(ids)).any()
    rule = GATES.get(name, lambda logits, ids: shares(softmax_of(logits, ids)))
    real = routing.expert_ids >= 0
    wanted = rule(own.logits, routing.expert_ids)
    np.testing.assert_allclose(routing.gates[real], wanted[real], rtol=1e-4, atol=1e-6)
    assert name == "hash" or 0 < np.abs(grads.w_logits[...]).max() < np.inf


def test_gshard_leaves_a_dropped_second_expert_its_share():
    config = tiny({"moe.router": "gshard", "gshard.second": "threshold", "gshard.threshold": 0.45})
    router = register.router["gshard"](config, 16, 6, 2, nnx.Rngs(0))
    own = router(np.random.default_rng(0).normal(size=(1, 40, 16)), CONTEXT)
    assert (own.expert_ids < 0).any()
    np.testing.assert_allclose(router.gates_for(own, own.expert_ids), own.gates, rtol=1e-5)


def test_the_share_counts_choices_and_not_their_order_or_tokens_without_a_record():
    now = Routing(jnp.array([[[0, 1], [0, 1], [0, -1], [0, 1], [0, 1]]]), None, None)
    then = jnp.array([[[1, 0], [2, 0], [0, 3], [NOT_ROUTED] * 2, [2, 3]]])
    assert changed_share(now, then, jnp.arange(5)[None] < 4) == pytest.approx(2 / 6)


@pytest.mark.parametrize(
    "layers",
    ["(global,moe)*2", "reversible(global,moe)", "mod[share=1](moe)", "expert_attention[expand=2]"],
)
def test_every_layer_takes_its_own_routes(layers):
    """The routes of a model whose router is reversed."""
    config = tiny({"model.layers": layers, "model.scan_repeats": 2, "model.remat": "full"})
    model, batch = build_model(config, 11), pack([range(1, 9)], [range(3, 8)], length=8)
    other = nnx.clone(model)
    for path, variable in nnx.to_flat_state(nnx.state(other, nnx.Param)):
        if path[-1] == "w_logits":
            variable[...] *= -1

    @jax.jit
    def run(model, other):
        routes = choices_in(other.with_options(trace="choices")(batch)[2], (2, 8))
        found = replaying(model, routes).with_options(trace="routing")(batch)[2]
        return routes, found, replaying(model, routes, takes=False)(batch)[0] - model(batch)[0]

    routes, found, difference = jax.device_get(run(model, other))
    assert len(routes) == 1 + ("*2" in layers) and not difference.any()
    for layer, ids in routes.items():
        real, taken = batch["segments"] > 0, found.traces[f"{layer}/expert_ids"]
        assert (np.sort(taken[real]) == np.sort(ids[real])).all()
        assert found.means[f"{layer}/route_changes"] > 0.5
    with pytest.raises(moe.UserError, match="routes for decoder/nothing"):
        replaying(model, {"decoder/nothing": ids})
