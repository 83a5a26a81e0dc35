"""What training says before its first step."""

import logging

import jax

from moe_transformer.models.by_layer import layer_modules
from moe_transformer.routing.top_k import TopK
from moe_transformer.training.step import TrainState
from moe_transformer.training.trainer import Trainer

_log = logging.getLogger(__name__)
_BFLOAT16_GIVES = {
    "gpu": "double the peak rate of matmuls, halve the activations, and allow cuDNN's attention",
    "tpu": "halve the activations and their traffic",
}


def announce(trainer: Trainer, state: TrainState, step: int, stop: int) -> None:
    size, train, (platform, kind) = trainer.size, trainer.train, trainer.device
    kernels = trainer.kernel_names if platform == "cpu" else []  # Autotuning has named the others.
    _log.info(
        f"{size['params_total']:,} parameters, {size['params_active']:,} active, "
        f"on {trainer.mesh.size} x {kind}" + "".join(f", {kernel}" for kernel in kernels)
    )
    if platform in _BFLOAT16_GIVES and trainer.config.model.dtype == "float32":
        _log.info(
            f"this run computes in float32. A new one with --set model.dtype=bfloat16 would "
            f"{_BFLOAT16_GIVES[platform]}. Weights and the optimizer would stay in float32."
        )
    if platform != "cpu" and not trainer.peak_flops:
        _log.info(f"the peak rate of {kind} is not known. Set train.peak_flops to log mfu.")
    if routers := _routers_without_gradient(trainer, state):
        _log.warning(
            f"at k = 1 these weights keep their gates normalised to 1, so only the balance "
            f"losses train {routers[0]} and its like. For gates that vary, and so other "
            "outputs, start a run with top_k.normalize=false."
        )
    if step >= stop:
        _log.info("nothing to train: raise --steps or train.steps above %d.", step)
    elif stop > train.steps:
        _log.warning("--steps goes past the schedule's end, train.steps=%d.", train.steps)


def _routers_without_gradient(trainer: Trainer, state: TrainState) -> list[str]:
    ks = {path: a for path, a in state.buffers.items() if path.endswith("/trained_k")}
    stored = trainer.paths.unstack(jax.device_get(ks), list)
    return [
        path
        for path, router in layer_modules(trainer.abstract_model).items()
        if isinstance(router, TopK) and router.has_constant_gates(stored[f"{path}/trained_k"])
    ]
