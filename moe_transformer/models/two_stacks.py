"""The bodies with an encoder for the inputs and a decoder for the targets.

Each has only the parts that its tasks need. Tasks share the stacks and the text's embeddings.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import Image, Label, Task, Text
from moe_transformer.layers import State, Stats
from moe_transformer.models.embedding import Embedding
from moe_transformer.models.model import Batch, Model, reads_memory
from moe_transformer.models.pixels import ImageInput, ImageInputConfig, Pixels


class TwoStacks(Model):
    """Text and images are encoded. A class is added to each of the decoder's inputs, and is
    predicted from the mean of the encoder's outputs."""

    encoder: Any
    decoder: Any
    inputs: nnx.Dict
    heads: nnx.Dict

    def __init__(self, config: Experiment, vocab_size: int, tasks: Sequence[Task], rngs: nnx.Rngs):
        super().__init__(config, vocab_size, tasks, rngs)
        self._require_stacks_fit(config)
        model, modalities = self.config, [m for t in tasks for m in (t.inputs, t.targets)]
        if Text() in modalities:
            outputs = None if any(task.targets == Text() for task in tasks) else 0
            self.symbols = Embedding(model, vocab_size, rngs, outputs)
        self.add_target_space(rngs)
        self.inputs, self.heads = nnx.Dict(), nnx.Dict()
        for task in tasks:
            if hasattr(nnx.Dict, task.name):
                raise UserError(f"{task.name} cannot name a part, as Flax uses it. Rename it.")
            if isinstance(task.inputs, Label):
                self.inputs[task.name] = Embedding(model, len(task.inputs.names), rngs, outputs=0)
            if isinstance(task.inputs, Image):
                self.inputs[task.name] = ImageInput(config, task.inputs.shape, rngs)
            if isinstance(task.targets, Label):
                self.heads[task.name] = Embedding(model, 0, rngs, outputs=len(task.targets.names))
            if isinstance(task.targets, Image):
                self.heads[task.name] = Pixels(config, task.targets.shape, rngs)
        grids = [m.grid for _, m in nnx.iter_graph(self) if isinstance(m, Pixels | ImageInput)]
        longest = max([config.train.seq_len, *(len(grid.order) for grid in grids)])
        config = config.override({"train.seq_len": longest})
        if any(map(_is_encoded, tasks)):
            self.add_stack("encoder", config, rngs, str(model.encoder_layers), causal=False)
        if any(map(_is_decoded, tasks)):
            self.add_stack("decoder", config, rngs, model.layers)

    def __call__(
        self, batch: Batch, state: State = None, *, key: Array | None = None
    ) -> tuple[Array, State, Stats]:
        task, stats = batch.get("task", self.tasks[0]), Stats()
        memory: dict[str, Any] = {}
        if state is None and _is_encoded(task):
            memory, stats = self._encode(batch, task, key)
        if not _is_decoded(task):
            return _pooled(batch["segments"], **memory), state, stats
        context = self._decoder_context(batch, task, key).replace(**memory)
        if isinstance(task.targets, Image):
            x_BxLxD = self.heads[task.name].embed(batch["tokens"], context)
        else:
            x_BxLxD = self.symbols.embed(batch["tokens"])
        if isinstance(task.inputs, Label):
            x_BxLxD += self.inputs[task.name].embed(batch["inputs"])
        x_BxLxD, state, more = self.run_stack(
            "decoder", self.add_task_embedding(x_BxLxD, task), context, state
        )
        return x_BxLxD, state, stats | more

    def logits(self, x_BxLxD: Array, task: Task | None = None) -> Array:
        task = task or self.tasks[0]
        return (self.symbols if task.targets == Text() else self.heads[task.name]).logits(x_BxLxD)

    def init_state(self, batch: Batch, max_length: int) -> State:
        task = batch.get("task", self.tasks[0])
        memory = self._encode(batch, task, None)[0] if _is_encoded(task) else {}
        context = self._decoder_context(batch, task, None).replace(**memory)
        return self.decoder.init_state(context, max_length, self.config.dtype)

    def tokens_through(self, path: str, task: Task, length: int, input_length: int) -> int:
        part, name, *rest = [*path.split("/"), ""]
        if part.startswith("encoder"):
            is_image = isinstance(task.inputs, Image)
            return (
                len(self.inputs[task.name].grid.order)
                if is_image
                else input_length * _is_encoded(task)
            )
        if part == "inputs" and name == task.name and isinstance(task.inputs, Image):
            return self.inputs[name].positions[int(rest[1])]
        uses = {"symbols": task.targets == Text(), "decoder": _is_decoded(task)}
        return length * uses.get(part, name == task.name)

    def _encode(self, batch: Batch, task: Task, key: Array | None) -> tuple[dict[str, Any], Stats]:
        segments_BxS, positions_BxS = batch["input_segments"], batch["input_positions"]
        if isinstance(task.inputs, Image):
            x_BxSxD = self.inputs[task.name](batch["inputs"][:, 0])
            segments_BxS = jnp.broadcast_to(segments_BxS, x_BxSxD.shape[:2])
            positions_BxS += jnp.arange(x_BxSxD.shape[1])
            fields = {"tokens": None, **self.inputs[task.name].grid.at(positions_BxS)}
        else:
            x_BxSxD, fields = self.symbols.embed(batch["inputs"]), {"tokens": batch["inputs"]}
        fields |= {"positions": positions_BxS, "segments": segments_BxS, "causal": False}
        context = self.context(batch, key, **fields)
        x_BxSxD, _, stats = self.run_stack(
            "encoder", self.add_task_embedding(x_BxSxD, task), context
        )
        return {"memory": x_BxSxD, "memory_segments": segments_BxS}, stats

    def _decoder_context(self, batch: Batch, task: Task, key: Array | None) -> Context:
        is_image = isinstance(task.targets, Image)
        fields = self.heads[task.name].grid.at(batch["positions"]) if is_image else {}
        return self.context(batch, key, **fields)

    def _require_stacks_fit(self, config: Experiment) -> None:
        model = self.config
        if model.encoder_layers and reads_memory(config, model.encoder_layers):
            raise UserError(
                "model.encoder_layers has a layer that reads an encoder, such as cross."
            )
        for task in self.tasks:
            start = f"{model.name} has a task that is {task.kinds}, so"
            if _is_encoded(task) and not model.encoder_layers:
                raise UserError(f"{start} it needs model.encoder_layers.")
            if _is_decoded(task) and _is_encoded(task) != reads_memory(config, model.layers):
                verb = "needs a" if _is_encoded(task) else "can have no"
                raise UserError(f"{start} model.layers {verb} layer that reads the encoder: cross.")


def _is_encoded(task: Task) -> bool:
    return isinstance(task.inputs, Text | Image)


def _is_decoded(task: Task) -> bool:
    return not isinstance(task.targets, Label)


def _pooled(segments_BxL: Array, memory: Array, memory_segments: Array) -> Array:
    """For each label's slot, the mean of its own input's vectors."""
    own_BxLxS = segments_BxL[..., None] == memory_segments[:, None]
    shares_BxLxS = own_BxLxS / jnp.maximum(own_BxLxS.sum(-1, keepdims=True), 1)
    return jnp.matmul(shares_BxLxS, memory, precision="highest").astype(memory.dtype)


@register.model("transformer_moe")
class Transformer(TwoStacks):
    """An encoder and a decoder from text to text, each with its own layer string."""

    accepts: ClassVar[tuple[str, ...]] = ("text to text",)

    @classmethod
    def usual_task(cls, config: Experiment) -> Task:
        return Task(Text())


@register.model("multimodel")
class MultiModel(Transformer):
    """One encoder for text and images, under class heads and a decoder (Kaiser et al., 2017)."""

    accepts = ("text to text", "text to label", "image to label", "image to text")
    sections = (ImageInputConfig,)


@register.model("image_transformer")
class ImageTransformer(TwoStacks):
    """Generates an image an intensity at a time, from nothing, a class, text or an image."""

    accepts = ("nothing to image", "label to image", "text to image", "image to image")
    sections = (ImageInputConfig,)

    @classmethod
    def usual_task(cls, config: Experiment) -> Task:
        inputs = Text() if config.model.encoder_layers else Label(tuple("0123456789"))
        return Task(inputs, Image((32, 32, 3)))
