import numpy as np

from moe_transformer import Experiment, register
from moe_transformer.evaluation.losses import token_losses
from tests.reference.vectors import cases, check_output_and_gradient, close


@cases("xent_*")
def test_losses(case):
    options = {name: case[name] for name in ("label_smoothing", "z_loss") if name in case}
    weights = case["labels"] != 0 if "weight_sum" in case else 1

    def loss(logits):
        nats, terms = token_losses(logits, case["labels"], **options)
        return weights * (nats + sum(terms.values()))

    check_output_and_gradient(loss, case, wrt="logits")
    if "loss_sum" in case:
        close(loss(case["logits"]).sum(), case["loss_sum"])


@cases("noam_schedule")
def test_noam(case):
    train = {name: case[name] for name in ("learning_rate", "warmup_steps")} | {"steps": 10**9}
    config = Experiment({"model.hidden_size": case["hidden_size"], "train": train})
    np.testing.assert_allclose(register.schedule["noam"](config)(case["steps"]), case["y"], 1e-5)
