"""The reference model of DPO and of a KL term: the run's own step 0."""

from pathlib import Path
from typing import Any, ClassVar

import jax
from flax import nnx
from jax.sharding import Mesh

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import Adapted, Arrays, arrays, layout, path_of, with_arrays
from moe_transformer.data import Dataset
from moe_transformer.models import Model
from moe_transformer.models.by_layer import LayerPaths
from moe_transformer.models.lora import LoRAConfig
from moe_transformer.optim.update import frozen_paths
from moe_transformer.runs.checkpoints import Stored, saved_steps
from moe_transformer.runs.record import read_record
from moe_transformer.runs.weights import WeightReader
from moe_transformer.training.objectives import Objective

_ADAPTERS = "/lora_a", "/lora_b"


class PolicyObjective(Objective):
    """One that runs the model as decoding does, and may compare it with its step 0."""

    data: ClassVar[str]
    """The `objective` of the problems that it learns from."""
    problem: ClassVar[str]
    """One of those."""
    metrics: ClassVar[tuple[str, ...]]
    """Those that both its steps and its validation give, besides the loss."""

    @property
    def keeps_start(self) -> bool:
        return True

    def require_data(self, part: Dataset) -> None:
        train = self.config.train
        if part.objective != self.data:
            raise UserError(
                f"train.objective={train.objective} cannot learn from {part.name}. Use --problem "
                f"{self.problem}, or --set train.objective={part.objective or 'likelihood'}."
            )
        if train.loss != "softmax" or train.label_smoothing or train.z_loss:
            raise UserError(
                f"train.objective={train.objective} takes no other train.loss than softmax, and "
                "no train.label_smoothing or train.z_loss. Set those to 0."
            )
        if self.keeps_start and self.run_dir and (saved := saved_steps(self.run_dir)):
            _require_start(self.run_dir, saved)
        if (train.accumulate > 1 or train.batch_ramp) and self.config.moe.losses.get(
            "global_balance"
        ):
            raise UserError(
                f"train.objective={train.objective} counts no choices across micro-batches. "
                "Use moe.losses.balance in place of global_balance, or only one micro-batch."
            )

    def load(self, mesh: Mesh) -> Arrays:
        if not (self.keeps_start and self.run_dir):
            return {}
        return read_start(self.run_dir, self.config, self.abstract_model, mesh)

    def layout(self, mesh: Mesh) -> Any:
        if not self.keeps_start:
            return {}
        shapes, shared = layout(self.abstract_model, mesh), _base(self.config, self.abstract_model)
        return {path: like for path, like in shapes.items() if path not in shared}


def read_start(run_dir: Path, config: Experiment, model: Model, mesh: Mesh) -> Arrays:
    """Returns the arrays of step 0, without those that LoRA has kept frozen ever since."""
    _require_start(run_dir, saved_steps(run_dir))
    record = read_record(run_dir)
    changed = [key for entry in record.history if entry["step"] for key in entry["changed"]]
    has_moved = any(key.startswith(("lora.", "rules.")) for key in changed)
    shared = set() if has_moved else _base(config, model)
    stored = Stored(run_dir, 0, "weights", checked=not shared)  # Loading the base has checked it.
    reader = WeightReader(stored, model, record.config_at(0)[LoRAConfig].scale)
    if not any(path.endswith(_ADAPTERS) for path in reader.dtypes.keys() - reader.absent):
        shared |= reader.absent
    wanted = {path: like for path, like in layout(model, mesh).items() if path not in shared}
    return LayerPaths(model).fill(wanted, reader.restore)


def at_start(model: Model, start: Arrays) -> Model:
    """Returns a copy with these arrays in place of its own, and no adapter that they lack."""
    copy = with_arrays(model, jax.lax.stop_gradient(arrays(model) | start))
    for keys, module in list(nnx.iter_modules(copy)):
        for name, w in list(vars(module).items()):
            if isinstance(w, Adapted) and path_of((*keys, name, "lora_b")) not in start:
                setattr(module, name, w.base)
    return copy


def _base(config: Experiment, model: Model) -> set[str]:
    return frozen_paths(config, model) if config[LoRAConfig].rank else set()


def _require_start(run_dir: Path, saved: list[int]) -> None:
    if 0 not in saved:
        raise UserError(
            f"the reference is step 0 of {run_dir}, which it has not kept. Start a stage, by "
            "moe fork --problem."
        )
