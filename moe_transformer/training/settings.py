"""The settings of training."""

import itertools
import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

import pydantic
from flax.core import FrozenDict
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from moe_transformer.core.config import Affects, Count, Grows, Needs, Rate, Section, name_in
from moe_transformer.core.registry import register

Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
_Sizes = Annotated[
    Mapping[Count, Count],
    pydantic.AfterValidator(lambda sizes: FrozenDict(sorted(sizes.items()))),
    pydantic.PlainSerializer(lambda sizes: {str(step): size for step, size in sizes.items()}),
]
_NEEDS_ADAM = Needs("optimizer", ("adamw", "muon", "muonh"))
_NEEDS_PIECEWISE = Needs("schedule", ("piecewise",))


@register.section("train")
class TrainConfig(Section):
    affects_by_default = Affects.NEXT_STEPS

    steps: Annotated[Count, Grows.WITH_STEPS] = 1000
    """The length of the schedule, in optimizer steps."""
    batch_size: Annotated[Count, Affects.STATE] = 16
    """Sequences in one optimizer step, over all devices, until any `batch_ramp`."""
    batch_ramp: _Sizes = FrozenDict()
    """Larger batches, each after so many steps, as in `train.batch_ramp.1000=64`. They add
    micro-batches, so each is a multiple of `batch_size / accumulate`."""
    seq_len: Annotated[int, pydantic.Field(ge=1, le=2**20), Affects.STATE] = 128
    """Tokens in a sequence, and the most context that decoding uses."""
    accumulate: Count = 1
    """Gradient accumulation: into how many micro-batches a step is split."""
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32), Affects.STATE] = 0
    """Decides the initial weights, the data order, noise and dropout."""
    deterministic: bool = False
    """Whether a GPU's steps avoid operations whose rounding varies, so that resuming is exact."""
    peak_flops: PositiveFloat | None = None
    """One device's peak FLOPs a second, for `mfu`. By default the maker's figure for bfloat16."""

    optimizer: Annotated[str, name_in(register.optimizer), Affects.STATE] = "adamw"
    """adamw, adafactor, muon, muonh or sgd."""
    beta1: Annotated[Rate, Needs("optimizer", ("adamw", "muon", "muonh", "sgd"))] = 0.9
    """The momentum of AdamW, Muon and SGD."""
    beta2: Annotated[Rate, _NEEDS_ADAM] = 0.99
    """AdamW's decay of squared gradients."""
    epsilon: Annotated[PositiveFloat, _NEEDS_ADAM] = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled decay of matrices, per unit of learning rate. Vectors never decay."""
    clip_norm: NonNegativeFloat = 1.0
    """The largest global gradient norm. 0 is no clipping."""
    clip_activation_gradients: NonNegativeFloat = 0.0
    """The longest gradient that a token passes from one layer to the one before. 0 is any."""
    muon_matrices: Annotated[
        re.Pattern[str], Needs("optimizer", ("muon", "muonh")), Affects.STATE
    ] = re.compile(r"^(en|de)coder/(?!.*(router|table|taps|w_score))")
    """The paths of the matrices that Muon takes. AdamW takes the rest."""
    offload: Literal["none", "optimizer"] = "none"
    """What lives in the host's memory, and not the device's: `optimizer` is its moments."""
    max_bad_steps: Count = 5
    """A step that is not finite is skipped, and this many in a row stop the run."""
    ema_decay: Rate = 0.0
    """The decay of the weights' moving average (EMA), which evaluates and decodes. 0 is none."""

    schedule: Annotated[str, name_in(register.schedule)] = "cosine"
    """cosine, wsd (warm-up, stable, decay), noam or piecewise."""
    learning_rate: NonNegativeFloat = 3e-3
    """The peak rate; under noam, its multiplier."""
    warmup_steps: Annotated[NonNegativeInt, Grows.WITH_STEPS] = 100
    """Steps of linear warm-up. It shrinks to half of `steps` if it is longer."""
    final_fraction: Annotated[Fraction, Needs("schedule", ("cosine", "wsd"))] = 0.1
    """The last rate of cosine and wsd, as a share of the peak."""
    decay_fraction: Annotated[Fraction, Needs("schedule", ("wsd",))] = 0.2
    """The share of the steps over which wsd decays."""
    milestones: Annotated[tuple[Count, ...], _NEEDS_PIECEWISE, Grows.WITH_STEPS] = ()
    """The steps after which piecewise changes the rate."""
    milestone_fractions: Annotated[tuple[NonNegativeFloat, ...], _NEEDS_PIECEWISE] = ()
    """The rate after each of them, as a share of `learning_rate`."""
    dropout_anneal_steps: Annotated[NonNegativeInt, Grows.WITH_STEPS] = 0
    """Steps over which dropout falls linearly to nothing, but for attention's. 0 is never."""

    objective: Annotated[str, name_in(register.objective)] = "likelihood"
    """What a step minimises, given the model and a batch. See `moe list objectives`."""
    loss: Annotated[str, name_in(register.loss)] = "softmax"
    """softmax, focal or sigmoid. The logged loss is always the softmax's cross-entropy."""
    focal_gamma: Annotated[NonNegativeFloat, Needs("loss", ("focal",))] = 2.0
    """How strongly focal discounts the targets that the model already finds likely."""
    label_smoothing: Rate = 0.0
    """The probability that a target shares among all other tokens."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of the output logits' squared log-partition."""

    log_every: Annotated[Count, Affects.LOGS] = 10
    """Steps between rows of metrics.jsonl."""
    eval_every: Annotated[NonNegativeInt, Affects.LOGS, Grows.WITH_STEPS] = 0
    """Steps between evaluations. The last step always evaluates, and with 0 no other does."""
    eval_batches: Count | None = None
    """The most batches, of each part, in an evaluation during training. By default all."""
    checkpoint_every: Annotated[Count, Affects.LOGS] = 500
    """Steps between checkpoints. Every stop saves too."""
    keep_checkpoints: Annotated[Count, Affects.LOGS] = 3
    """How many of the newest checkpoints stay."""
    best_metric: Literal["loss", "accuracy"] = "loss"
    """What makes an evaluation the best."""
    keep_best: Annotated[bool, Affects.LOGS] = False
    """Whether the step of the best evaluation is saved, and stays."""
    patience: NonNegativeInt = 0
    """The run stops after this many evaluations in a row that are not the best. 0 is never."""

    @pydantic.model_validator(mode="after")
    def _micro_batches_are_equal(self) -> Self:
        if self.batch_size % self.accumulate:
            raise ValueError(
                f"train.accumulate={self.accumulate} does not divide "
                f"train.batch_size={self.batch_size}."
            )
        rows, sizes = self.batch_size // self.accumulate, [self.batch_size]
        for step, size in self.batch_ramp.items():
            if size % rows or size <= sizes[-1]:
                raise ValueError(
                    f"train.batch_ramp.{step}={size} must be above the {sizes[-1]} before it, and "
                    f"a multiple of the micro-batch, train.batch_size / train.accumulate = {rows}."
                )
            sizes.append(size)
        return self

    @pydantic.model_validator(mode="after")
    def _options_have_what_they_need(self) -> Self:
        if (self.keep_best or self.patience) and not self.eval_every:
            raise ValueError("train.keep_best and train.patience need train.eval_every.")
        if self.label_smoothing and self.loss != "softmax":
            raise ValueError(f"train.loss={self.loss} takes no train.label_smoothing.")
        rises = all(a < b for a, b in itertools.pairwise(self.milestones))
        if not rises or len(self.milestones) != len(self.milestone_fractions):
            raise ValueError(
                "train.milestones must rise, and have one train.milestone_fractions each."
            )
        return self
