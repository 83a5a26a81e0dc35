"""The bodies in which one stack reads tokens and gives tokens."""

from collections.abc import Sequence
from typing import Literal

from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import Task, Text
from moe_transformer.layers import State, Stats
from moe_transformer.models.embedding import Embedding
from moe_transformer.models.model import Batch, Model, Wiring, reads_memory


@register.section("attention_lm")
class AttentionLMConfig(Section):
    inputs: Literal["prepend", "aligned"] = "prepend"
    """Whether a problem's input comes before its target, or is read whole, with no causal mask, to
    give one target at each of its tokens."""


@register.section("aligned")
class AlignedConfig(Section):
    mask_right: bool = False
    """Whether an output is blind to the inputs after its own."""


class OneStack(Model):
    def __init__(self, config: Experiment, vocab_size: int, tasks: Sequence[Task], rngs: nnx.Rngs):
        super().__init__(config, vocab_size, tasks, rngs)
        if self.config.encoder_layers or reads_memory(config, self.config.layers):
            raise UserError(
                f"{self.config.name} has no encoder, so it takes no model.encoder_layers, and no "
                "layer that reads one, such as cross. Use model.name=transformer_moe."
            )
        self.symbols = Embedding(self.config, vocab_size, rngs)
        if len(tasks) > 1:
            self.add_target_space(rngs)
        self.add_stack("decoder", config, rngs, self.config.layers, causal=self.causal)

    def __call__(
        self, batch: Batch, state: State = None, *, key: Array | None = None
    ) -> tuple[Array, State, Stats]:
        context = self.context(batch, key, causal=self.causal)
        x_BxLxD = self.symbols.embed(batch["tokens"])
        if len(self.tasks) > 1:
            x_BxLxD = self.add_task_embedding(x_BxLxD, batch["task"])
        return self.run_stack("decoder", x_BxLxD, context, state)

    def logits(self, x_BxLxD: Array, task: Task | None = None) -> Array:
        return self.symbols.logits(x_BxLxD)

    def init_state(self, batch: Batch, max_length: int) -> State:
        stack = self.decoder  # type: ignore[attr-defined]
        return stack.init_state(self.context(batch, None), max_length, self.config.dtype)


@register.model("attention_lm_moe")
class AttentionLM(OneStack):
    """A language model: one causal stack, which can also read an input before its target."""

    accepts = ("nothing to text", "text to text")
    sections = (AttentionLMConfig,)

    def __init__(self, config: Experiment, vocab_size: int, tasks: Sequence[Task], rngs: nnx.Rngs):
        self.causal = self.wiring(config) != "aligned"
        if not (self.causal or all(task.inputs for task in tasks)):
            raise UserError(
                "attention_lm.inputs=aligned needs a problem with inputs, such as unscramble."
            )
        super().__init__(config, vocab_size, tasks, rngs)

    @classmethod
    def usual_task(cls, config: Experiment) -> Task:
        return Task(Text()) if cls.wiring(config) == "aligned" else Task()

    @classmethod
    def wiring(cls, config: Experiment) -> Wiring:
        return config[AttentionLMConfig].inputs


@register.model("aligned")
class Aligned(OneStack):
    """One output for each input token, all at once."""

    accepts = ("text to text",)
    sections = (AlignedConfig,)

    def __init__(self, config: Experiment, vocab_size: int, tasks: Sequence[Task], rngs: nnx.Rngs):
        self.causal = config[AlignedConfig].mask_right
        super().__init__(config, vocab_size, tasks, rngs)

    @classmethod
    def usual_task(cls, config: Experiment) -> Task:
        return Task(Text())

    @classmethod
    def wiring(cls, config: Experiment) -> Wiring:
        return "aligned"
