"""Group relative policy optimisation (Shao et al., 2024), as a mean over all a step's tokens."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from moe_transformer.core.batch import Batch
from moe_transformer.core.errors import UserError
from moe_transformer.core.progress import progress
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import Task
from moe_transformer.data import Dataset, Tokenizer
from moe_transformer.evaluation.scores import Limits
from moe_transformer.layers import Stats
from moe_transformer.layers.moe.routed import ROUTE_CHANGES
from moe_transformer.models import Model
from moe_transformer.models.replay import replaying
from moe_transformer.runs import Run
from moe_transformer.training.batch_sources import BatchSource
from moe_transformer.training.post_training.policy import target_log_probs
from moe_transformer.training.post_training.prompts import Prompts
from moe_transformer.training.post_training.reference import PolicyObjective, at_start
from moe_transformer.training.post_training.rollouts import Rollouts
from moe_transformer.training.post_training.settings import GRPOConfig


@register.objective("grpo")
class GRPO(PolicyObjective):
    """Samples a group of completions for each prompt, and favours those with more reward."""

    sections = (GRPOConfig,)
    data, problem = "grpo", "prompts"
    metrics = "reward", "completion_length"

    @property
    def keeps_start(self) -> bool:
        return self.config[GRPOConfig].kl_weight > 0

    def require_data(self, part: Dataset) -> None:
        super().require_data(part)
        own, size = self.config[GRPOConfig], self.config.train.batch_size
        register.reward[own.reward]
        if size % own.group_size:
            raise UserError(
                f"grpo.group_size={own.group_size} does not divide train.batch_size={size}, "
                "which counts completions."
            )
        for step, size in self.config.train.batch_ramp.items():
            if step % own.updates or size % own.group_size:
                raise UserError(
                    f"train.batch_ramp.{step}={size} must come after a multiple of grpo.updates="
                    f"{own.updates} steps, and be a multiple of grpo.group_size={own.group_size}."
                )

    def require_fit(self, tokenizer: Tokenizer, tasks: Sequence[Task]) -> None:
        if self.config.model.allow_noncausal or tasks != (Task(),):
            raise UserError("train.objective=grpo needs a causal language model with one task.")

    def batches(self, dataset: Dataset) -> BatchSource:
        return Rollouts(self.config, dataset)

    def with_fields(self, batch: Batch) -> Batch:
        """In place of advantages, the targets' parity, so that `moe check` meets a gradient."""
        signs_BxL = (batch["targets"] % 2 - 0.5).astype(np.float32)
        fields: Any = {"log_probs": np.zeros_like(signs_BxL), "advantages": signs_BxL}
        return batch | fields

    def size(self, batch: Batch) -> Array:
        return (batch["weights"] * (batch["segments"] > 0)).sum()

    def __call__(self, model: Model, batch: Any, key: Array) -> tuple[Array, Stats]:
        own = self.config[GRPOConfig]
        # Only a completion's slots need logits.
        slots_BxN = jnp.argsort(-batch["weights"], 1, stable=True)[:, : own.max_new_tokens]
        names = "targets", "weights", "segments", "log_probs", "advantages"
        kept = {name: jnp.take_along_axis(batch[name], slots_BxN, 1) for name in names}
        kept["weights"] *= kept["segments"] > 0

        def log_probs(model: Model) -> tuple[Array, Stats]:
            x_BxLxD, _, stats = model(batch)
            x_BxNxD = jnp.take_along_axis(x_BxLxD, slots_BxN[..., None], 1)
            return target_log_probs(model, x_BxNxD, kept, own.temperature), stats

        def mean(values_BxN: Array) -> Array:
            return (kept["weights"] * values_BxN).sum() / kept["weights"].sum().clip(1)

        now_BxN, stats = log_probs(replaying(model, batch.get("routes", {}), takes=own.replay))
        ratios_BxN = jnp.exp(now_BxN - kept["log_probs"] * (kept["weights"] > 0))
        free_BxN = ratios_BxN * kept["advantages"]
        clipped_BxN = ratios_BxN.clip(1 - own.clip, 1 + own.clip) * kept["advantages"]
        loss = -mean(jnp.minimum(free_BxN, clipped_BxN))
        means = {"clipped": mean(clipped_BxN < free_BxN)}
        if own.kl_weight:
            # Schulman's estimate. Times the ratio, its gradient is unbiased too, as in TRL.
            gaps_BxN = log_probs(at_start(model, self.given))[0] - now_BxN
            means["kl"] = mean(ratios_BxN * (jnp.expm1(gaps_BxN) - gaps_BxN))
            loss += own.kl_weight * means["kl"]
        if changes := [a for name, a in stats.means.items() if name.endswith(ROUTE_CHANGES)]:
            means[ROUTE_CHANGES] = jnp.stack(changes).mean()
        return loss, stats | Stats(means=means)

    def scores(self, run: Run, part: Dataset, split: str, limits: Limits) -> dict[str, float]:
        """Of greedy completions. The `loss` is minus the reward, so that lower is better."""
        prompts, size = Prompts(self.config, part, split), self.config.train.batch_size
        fitting = filter(None, map(prompts.fitting, range(len(prompts))))
        chunks = iter(lambda: list(itertools.islice(fitting, size)), [])
        rewards, lengths = list[float](), list[int]()
        for chunk in progress("evaluating", "batches", itertools.islice(chunks, limits.batches)):
            if limits.stops():
                return {"loss": math.nan}
            padded = chunk + chunk[-1:] * (size - len(chunk))  # One shape is compiled.
            samples = prompts.complete(run, padded, count=1, temperature=0)[: len(chunk)]
            rewards += prompts.rewards(chunk, samples).ravel().tolist()
            lengths += [len(sample.token_ids) for sample in samples]
        return {
            "loss": 0 - float(np.mean(rewards)),
            "reward": float(np.mean(rewards)),
            "reward_error": float(np.std(rewards) / math.sqrt(max(len(rewards) - 1, 1))),
            "accuracy": float(np.mean(np.array(rewards) >= 1)),
            "completion_length": float(np.mean(lengths)),
            "prompts": len(rewards),
        }
