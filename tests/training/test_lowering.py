"""Whole steps, lowered for accelerators. It needs none of their compilers."""

import jax
import pytest

from moe_transformer.core import sharding
from moe_transformer.distributed.chips import CHIPS
from moe_transformer.training.trainer import Trainer
from tests.accelerators import BLOCKS, step_config
from tests.programs import equations


@pytest.mark.parametrize("experts", [1, 8])
@pytest.mark.parametrize("name", ["a100", "h100", "v5p"])
def test_a_step_lowers_with_its_devices_kernels(name, experts):
    chip, config = CHIPS[name], step_config()
    mesh = sharding.abstract_mesh({"expert": experts}, sharding.Device(chip.platform, chip.kind))
    trainer = Trainer(config, 512, mesh)
    text = trainer.lower().as_text()
    assert ("@mosaic_gpu" in text) == (name == "h100" and jax.__version_info__ >= (0, 11))
    assert ("@tpu_custom_call" in text) == (name == "v5p")
    assert ("ragged_all_to_all" in text) == (name == "v5p" and experts > 1)
    if chip.platform == "gpu":
        found = list(equations(trainer.trace().jaxpr.jaxpr))
        waits = sum(times for eqn, times in found if eqn.primitive.name in ("while", "cond"))
        assert waits == (2 * BLOCKS if experts > 1 else 0)
        shapes = (getattr(v.aval, "shape", ()) for eqn, _ in found for v in eqn.outvars)
        assert not any(shape[-2:] == (config.train.seq_len,) * 2 for shape in shapes)
