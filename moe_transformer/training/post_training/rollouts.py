"""GRPO's batches: groups of completions from the present weights, with their advantages."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from moe_transformer.core.batch import Batch
from moe_transformer.core.config import Experiment
from moe_transformer.core.ramp import Ramp
from moe_transformer.data import Dataset
from moe_transformer.distributed import cluster
from moe_transformer.runs import Run
from moe_transformer.training.batch_sources import BatchSource
from moe_transformer.training.post_training.policy import make_batch
from moe_transformer.training.post_training.prompts import Prompts
from moe_transformer.training.post_training.settings import GRPOConfig

_log = logging.getLogger(__name__)
_SHOWN, _IDLE_ROLLOUTS = 8, 5


class Rollouts(BatchSource):
    """Each serves `grpo.updates` steps, and follows from the seed, its number and the weights."""

    reads_model = True

    def __init__(self, config: Experiment, dataset: Dataset) -> None:
        self._train, self._own = config.train, config[GRPOConfig]
        self._prompts = Prompts(config, dataset, "train")
        self._ramp = Ramp(self._train)
        self._latest: dict[str, Any] = {}
        """Its `number`, its `batch`, and the `figures` that are logged."""
        self._shown: list[dict[str, Any]] = []
        self._idle = 0

    def batch(self, rows: range, run: Run | None) -> Batch:
        number = self._ramp.step_of(rows.start) // self._own.updates
        if self._latest.get("number") != number:
            assert run
            self._roll_out(number, run)
        return self._latest["batch"]

    def metrics(self, rows: range) -> dict[str, float]:
        return {name: float(value) for name, value in self._latest["figures"].items()}

    def samples(self) -> list[dict[str, Any]]:
        return self._shown

    def state(self, step: int) -> Mapping[str, Any]:
        """The weights that made a rollout are gone after its first step."""
        return self._latest if step % self._own.updates else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._latest = dict(state)

    def _roll_out(self, number: int, run: Run) -> None:
        own = self._own
        first, stop = (
            self._ramp.before(n * own.updates) // own.updates for n in (number, number + 1)
        )
        places = range(first // own.group_size, stop // own.group_size)
        prompts = [self._prompts.at(place, self._train.seed) for place in places]
        samples = self._prompts.complete(run, prompts, own.group_size, own.temperature, first)
        rewards_PxG = self._prompts.rewards(prompts, samples)
        advantages_Bx1 = advantages(rewards_PxG).reshape(-1, 1)

        batch: Any = make_batch(run, samples, length=self._prompts.lengths(run, prompts)[1])
        batch["advantages"] = (advantages_Bx1 * batch["weights"]).astype(np.float32)
        is_equal_P = ~advantages_Bx1.reshape(rewards_PxG.shape).any(1)
        if not own.kl_weight:  # As padding, they cost no expert's time and add no balance loss.
            batch["segments"][is_equal_P.repeat(own.group_size)] = 0
            # Their tokens still count in the mean.
            batch["advantages"] *= (
                batch["weights"][batch["segments"] > 0].sum() / batch["weights"].sum()
            )
        if not batch["routes"]:
            del batch["routes"]
        figures = {
            "epochs": places.stop / len(self._prompts),
            "train/reward": rewards_PxG.mean(),
            "train/reward_std": rewards_PxG.std(1, ddof=1).mean(),
            "train/equal_groups": is_equal_P.sum(),
            "train/completion_length": np.mean([len(s.token_ids) for s in samples]),
            "train/truncated": np.mean([not s.has_stopped for s in samples]),
        }
        self._idle = self._idle + 1 if is_equal_P.all() else 0
        if self._idle == _IDLE_ROLLOUTS and cluster.is_leader():
            _log.warning(
                f"no group of the last {self._idle} rollouts had two different rewards, so nothing "
                f"is learned. The completion {samples[0].text[:200]!r} got {rewards_PxG[0, 0]:g}."
            )
        self._latest = {"number": number, "batch": batch, "figures": figures}
        self._shown = [
            {"prompt": str(prompt.row["prompt"]), "completion": sample.text, "reward": rewards[0]}
            for prompt, sample, rewards in zip(
                prompts[:_SHOWN], samples[:: own.group_size], rewards_PxG.tolist(), strict=False
            )
        ]


def advantages(rewards_PxG: np.ndarray) -> np.ndarray:
    """Returns the rewards, standardised within each group. One of equal rewards gets exactly 0."""
    shifted_PxG = rewards_PxG - rewards_PxG[:, :1]
    centred_PxG = shifted_PxG - shifted_PxG.mean(1, keepdims=True)
    return centred_PxG / (shifted_PxG.std(1, ddof=1, keepdims=True) + 1e-4)
