"""A user's plug-in of each kind, written against release 1. Never edit it."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from moe_transformer import Section, hparams, register
from moe_transformer.data import ExampleProblem, Label, MixtureProblem, Tokenizer, read_lines
from moe_transformer.layers import Expert, Layer, Stats, project, weight
from moe_transformer.layers.attention import Attention, remember
from moe_transformer.models import Model
from moe_transformer.routing import LinearRouter, Routing, token_mean


@register.section("old_shift")
class ShiftConfig(Section):
    gain: float = 1.0


@register.layer
class OldShift(Layer):
    sections = (ShiftConfig,)

    def __init__(self, config, width, rngs):
        self.width, self.gain = width, config.old_shift.gain
        self.w = weight(rngs, (width, width), ("width", None))
        self.offset = nnx.Param(0.1 * jax.random.normal(rngs.params(), (width,)))
        self.calls = nnx.Variable(jnp.zeros(()))

    def init_state(self, context, max_length, dtype):
        return jnp.zeros((len(context.positions), 1, self.width), dtype)

    def choose_kernel(self, dtype):
        self.is_chosen = True
        return "old kernel"

    def __call__(self, x, context, state=None):
        if context.train:
            self.calls[...] += 1
        joined = jnp.concatenate([x[:, :1] if state is None else state, x], 1)
        previous = jnp.where(context.positions[..., None] > 0, joined[:, :-1], 0)
        if state is not None:
            state = jnp.take_along_axis(joined, context.valid.sum(1)[:, None, None], 1)
        y = self.gain * project(previous, self.w) + self.offset[...] / (1 + self.calls[...])
        size = token_mean((y**2).mean(-1), context)
        return y * (1 + getattr(self, "is_chosen", False)), state, Stats({"size": 0.01 * size})


@register.layer
class OldLaterHalf(Attention):
    def attend(self, q, k, v, context, state):
        (k, v), span, state = remember((k, v), context, state)
        span = span.near(behind=context.positions // 2, ahead=0)
        return self.attend_over(q, k, v, span, context), state


@register.balance_loss
def old_spread(routing, context):
    return token_mean(routing.logits.var(-1), context)


@register.router
class OldSoftplus(LinearRouter):
    losses: ClassVar = {"balance": 0.01, "old_spread": 0.02}

    def __call__(self, x, context):
        logits = self.logits(x)
        top, expert_ids = jax.lax.top_k(logits, self.k)
        return Routing(expert_ids, jax.nn.softplus(top), logits)


@register.expert
class OldSine(Expert):
    def weights(self, width, matrix):
        size = self.config.hidden_sizes[0]
        return {
            "up": matrix(width, size, "width", "hidden"),
            "down": matrix(size, width, "hidden", "width"),
        }

    def apply(self, x, linear, weights):
        return linear(jnp.sin(linear(x, weights["up"])), weights["down"])


@register.model
class OldBody(Model):
    accepts = ("text to text",)

    def __init__(self, config, vocab_size, tasks, rngs):
        super().__init__(config, vocab_size, tasks, rngs)
        shape = vocab_size, self.config.hidden_size
        self.table = weight(rngs, shape, (None, "width"), std=0.3)
        self.add_target_space(rngs)
        self.add_stack("decoder", config, rngs, self.config.layers)

    def __call__(self, batch, state=None, *, key=None):
        x = self.aimed(self.table[...][batch["tokens"]], self.tasks[0])
        return self.run_stack("decoder", x, self.context(batch, key), state)

    def logits(self, x, task=None):
        return x @ self.table[...].T

    def init_state(self, batch, max_length):
        return self.decoder.init_state(self.context(batch, None), max_length, self.config.dtype)

    @classmethod
    def wiring(cls, config):
        return "prepend"


@register.optimizer
def old_rms(config):
    return optax.chain(optax.scale_by_rms(config.train.beta2), optax.clip_by_block_rms(1.0))


@register.schedule
def old_decay(config):
    return lambda step: config.train.learning_rate * jnp.exp(-step.astype(float) / 20)


@register.loss
def old_squared(config, logits, targets):
    nats = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return nats + config.train.learning_rate * nats**2


@register.initializer
def old_signs(config, key, shape, std):
    return std * jax.random.rademacher(key, shape, jnp.float32)


@register.tokenizer
class OldAscii(Tokenizer):
    vocab_size, end_id = 128, 0

    def encode(self, text):
        return np.frombuffer(text.encode("ascii", "replace"), np.uint8).astype(np.int32)

    def decode(self, ids):
        return "".join(chr(i) for i in ids if i)


@register.metric
def old_length(config, outputs, targets):
    return float(np.mean([len(output) for output in outputs]))


@register.problem
class OldShout(ExampleProblem):
    metrics = ("old_length",)

    def splits(self):
        return ("train", "validation")

    def examples(self, split):
        words = {word for line in read_lines(self.path) for word in line.split()}
        return [(word, word.upper()) for word in sorted(words) if len(word) < 6]


class OldLengths(OldShout):
    targets, metrics = Label(), ()

    def examples(self, split):
        return [(word, str(len(word))) for word, _ in super().examples(split)]


@register.problem
class OldBoth(MixtureProblem):
    def parts(self):
        kinds = {"shout": (OldShout, 2), "lengths": (OldLengths, 1)}
        return {name: (kind(self.config, self.path), n) for name, (kind, n) in kinds.items()}


@register.hparams
def old_set():
    return hparams("attention_lm_moe_debug").override(
        {
            "model": {"name": "old_body", "hidden_size": 8, "scan_repeats": 2},
            "model.layers": "(old_shift[gain=0.5],old_later_half,moe)*2",
            "attention.num_heads": 2,
            "moe": {"router": "old_softplus", "expert": "old_sine"},
            "moe.num_experts": 4,
            "moe.hidden_sizes": 8,
            "init.kind": "old_signs",
            "data.tokenizer": "old_ascii",
            "train": {"optimizer": "old_rms", "schedule": "old_decay", "loss": "old_squared"},
            "train.steps": 30,
            "train.batch_size": 4,
            "train.seq_len": 16,
            "train.learning_rate": 0.01,
            "train.log_every": 5,
        }
    )


@register.sweep
def old_sweep():
    return {
        "method": "grid",
        "metric": {"name": "eval/loss", "goal": "minimize"},
        "parameters": {"train.learning_rate": {"values": [0.01, 0.003, 0.001]}},
    }
