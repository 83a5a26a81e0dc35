import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_transformer import Experiment, register
from moe_transformer.routing.capacity import limit
from tests.reference.vectors import cases, check_output_and_gradient, close, holding, whole


def check(case, name, settings, losses, *, causal):
    router = register.router[name](Experiment(settings), *case["w_gate"].shape, 2, nnx.Rngs(0))
    router = holding(router, {"w_logits": case["w_gate"]})
    context = whole(case["x"], causal=causal).replace(segments=jnp.asarray(case["nonpadding"], int))

    def gates(x):
        routing, _ = limit(router(x, context), context, case["capacity"])
        return (routing.chosen(context.valid) * routing.gates[..., None]).sum(2)

    check_output_and_gradient(gates, case, output="gates")
    routing = router(jnp.asarray(case["x"]), context)
    taken = limit(routing, context, case["capacity"])[1]
    np.testing.assert_array_equal(taken, (case["combine"] > 0).sum((1, 3)))
    if "loss" in case:
        loss = sum(w * register.balance_loss[n](routing, context) for n, w in losses.items())
        close(loss, case["loss"])


@cases("switch_*")
@pytest.mark.parametrize("causal", [False, True])
def test_switch(case, causal):
    check(case, "switch", {}, {"sequence_balance": 1, "z": case["z_loss"]}, causal=causal)


@cases("top2_*")
def test_gshard(case):
    settings = {"gshard": {"second": "threshold", "threshold": case["second_threshold"]}}
    check(case, "gshard", settings, {"first_choice": 1}, causal=False)
