"""The settings of training."""

from typing import Annotated, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from moe_transformer.config import Count, Rate, Section, name_in
from moe_transformer.registry import register

Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]


@register.section("train")
class TrainConfig(Section):
    steps: Count = 1000
    """The length of the schedule, in optimizer steps."""
    batch_size: Count = 16
    """Sequences in one optimizer step, over all devices."""
    seq_len: Count = 128
    """Tokens in a sequence, and the most context that decoding uses."""
    accumulate: Count = 1
    """Into how many micro-batches a step is split."""
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)] = 0
    """Decides the initial weights, the data order, noise and dropout."""

    optimizer: Annotated[str, name_in(register.optimizer)] = "adamw"
    """adamw or adafactor."""
    beta1: Rate = 0.9
    """AdamW's momentum."""
    beta2: Rate = 0.99
    """AdamW's decay of squared gradients."""
    epsilon: PositiveFloat = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled decay of matrices, per unit of learning rate. Vectors never decay."""
    clip_norm: NonNegativeFloat = 1.0
    """The largest global gradient norm. 0 is no clipping."""

    schedule: Annotated[str, name_in(register.schedule)] = "cosine"
    """cosine, wsd (warm-up, stable, decay) or noam."""
    learning_rate: NonNegativeFloat = 3e-3
    """The peak rate; under noam, its multiplier."""
    warmup_steps: NonNegativeInt = 100
    """Steps of linear warm-up. It shrinks to half of `steps` if it is longer."""
    final_fraction: Fraction = 0.1
    """The last rate of cosine and wsd, as a share of the peak."""
    decay_fraction: Fraction = 0.2
    """The share of the steps over which wsd decays."""

    label_smoothing: Rate = 0.0
    """The probability that a target shares among all other tokens."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of the output logits' squared log-partition."""

    log_every: Count = 10
    """Steps between rows of metrics.jsonl."""
    eval_every: NonNegativeInt = 0
    """Steps between evaluations. The last step always evaluates, and with 0 no other does."""
    checkpoint_every: Count = 500
    """Steps between checkpoints. Every stop saves too."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints stay."""

    @pydantic.model_validator(mode="after")
    def _micro_batches_are_equal(self) -> Self:
        if self.batch_size % self.accumulate:
            raise ValueError(
                f"train.accumulate={self.accumulate} does not divide "
                f"train.batch_size={self.batch_size}."
            )
        return self
