"""Chooses a step's kernels by measuring them on its devices, at its shapes."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from moe_transformer.distributed import cluster
from moe_transformer.kernels.autotuning import run_everywhere
from moe_transformer.kernels.choice import Kernels, Spec, SpecCollector, choose
from moe_transformer.models.building import use_kernels
from moe_transformer.runs.measured_kernels import MeasuredKernels
from moe_transformer.training.trainer import Trainer


def autotune(trainer: Trainer, recorded: MeasuredKernels) -> None:
    """Gives the trainer's model the winners, and adds them to `recorded`.

    Every process must call it, before the first step and before the state takes the memory.
    """
    device, specs = trainer.device, step_specs(trainer)
    cluster.require_same({str(spec): spec.candidates(device) for spec in specs})
    measure = functools.partial(run_everywhere, mesh=trainer.mesh, options=trainer.compiler_options)
    winners = []
    for spec in specs:
        choice = choose(spec, device, measure=measure, previous=recorded.winner(spec, device))
        recorded.add(spec, device, choice)
        winners.append((spec, choice.kernel))
    use_kernels(trainer.abstract_model, Kernels(tuple(winners), recorded.faulty(device)))


def step_specs(trainer: Trainer) -> list[Spec]:
    """Returns the operations of a step that have a choice of kernel."""

    def trace() -> None:
        for task in trainer.tasks:
            jax.eval_shape(lambda *a: trainer.pure.gradients(*a), *trainer.abstract_arguments(task))

    return specs_in(trace, trainer)


def specs_in(trace: Callable[[], Any], trainer: Trainer) -> list[Spec]:
    """Returns those that the trainer's model asks about while `trace` runs."""
    specs: list[Spec] = []
    use_kernels(trainer.abstract_model, SpecCollector(specs))
    try:
        with jax.sharding.use_abstract_mesh(trainer.mesh.abstract_mesh):
            trace()
    finally:
        use_kernels(trainer.abstract_model, Kernels())
    return specs
