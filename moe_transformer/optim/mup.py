"""muP (Yang et al., 2022): rates at which a step changes each output as much at any width.

That change follows the step's spectral norm. Adam's step has nearly one direction and entries of
one size, so its norm grows as the fan-in. Muon's has such entries and a flat spectrum, so its norm
grows as the root of that. MuonH's is a share of the matrix's own.
"""

from flax import nnx

from moe_transformer.core.config import Experiment
from moe_transformer.core.parameters import WeightParam, is_diet
from moe_transformer.optim.optimizers import is_muon_matrix

FAN_IN_POWERS = {"adamw": 1, "muon": 0.5, "muonh": 0}
"""By optimizer, the power of the fan-in by which the rate of a hidden matrix falls."""


def mup_rate(config: Experiment, path: str, w: nnx.Variable) -> float:
    model = config.model
    if model.parametrization == "standard" or not isinstance(w, WeightParam):
        return 1
    is_hidden = is_muon_matrix(config.train, path, w.get_raw_value()) and not is_diet((), w)
    power = FAN_IN_POWERS.get(config.train.optimizer, 1) if is_hidden else 1
    if not power and w.std:  # A share of a matrix is the same at any stored scale.
        return 1
    if "vocab" in w.axes:
        return model.table_scale / w.multiplier
    return (1 if w.lookup else min(1, model.base_width / w.fan_in) ** power) / w.multiplier
