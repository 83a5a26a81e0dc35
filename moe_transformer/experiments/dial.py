"""One number that scales a set: its width and depth, and from those its steps, batch and rate."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from moe_transformer.core.config import Experiment, Grows, Section, section_name
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.interop.settings import shown, spell_layers
from moe_transformer.models import abstract_model, model_size
from moe_transformer.models.layer_kinds import layer_config
from moe_transformer.models.layer_string import Blocks, LayerSpec, parse
from moe_transformer.models.model import body
from moe_transformer.models.settings import ModelConfig
from moe_transformer.models.stacking import find_repeats
from moe_transformer.optim.mup import FAN_IN_POWERS
from moe_transformer.training.settings import TrainConfig

LEAST, MOST = 1 / 16, 64


def scaled(config: Experiment, scale: float) -> Experiment:
    """`config` with `scale` times its width and depth, trained on as many tokens a parameter."""
    return config.override(scaled_settings(config, scale))


@functools.lru_cache(256)
def scaled_settings(config: Experiment, scale: float) -> dict[str, Any]:
    """Returns what `scaled` changes."""
    changes = _model(config, valid_scale(scale))
    growth = _active_parameters(config.override(changes)) / _active_parameters(config)
    return changes | _training(config, scale, growth) | _mup(config)


def stretched(config: Experiment, ratio: float) -> dict[str, Any]:
    """The settings of a run with `ratio` times the steps, which forgets as much of its weights."""
    sections: list[type[Section]] = [TrainConfig, *body(config).sections_used(config)]
    counts = {
        f"{section_name(section)}.{name}": _each(value, lambda n: max(round(n * ratio), 1))
        for section in sections
        for name, value, how in _marked(config[section])
        if how is Grows.WITH_STEPS
    }
    return counts | _ramp(config, ratio) | {"train.weight_decay": config.train.weight_decay / ratio}


def _ramp(config: Experiment, steps: float, batch: float = 1) -> dict[str, str]:
    """With its steps and its sizes multiplied. As JSON, a mapping replaces the one before."""
    ramp = config.train.batch_ramp.items()
    sizes = {max(round(step * steps), 1): round(size * batch) for step, size in ramp}
    return {"train.batch_ramp": json.dumps(sizes)} if sizes else {}


def valid_scale(scale: Any) -> float:
    if isinstance(scale, bool) or not isinstance(scale, int | float) or not LEAST <= scale <= MOST:
        raise UserError(f"the scale {scale} must be a number from 1/16 to {MOST}.")
    return scale


def _model(config: Experiment, scale: float) -> dict[str, Any]:
    ratio = _channels(width := config.model.hidden_size, scale) / width
    changes = dict(_grown(config, {ModelConfig, *body(config).sections_used(config)}, ratio))
    for name in ("layers", "encoder_layers"):
        if text := getattr(config.model, name):
            blocks = _deeper(_wider(parse(text), config, ratio), scale)
            changes |= {f"model.{name}": spell_layers(blocks)} if blocks != parse(text) else {}
    return changes


def _grown(
    config: Experiment, sections: Iterable[type[Section]], ratio: float
) -> Iterator[tuple[str, Any]]:
    """Each setting that follows a width which grows by `ratio`, with its new value."""
    width = round(config.model.hidden_size * ratio)
    for section in sections if ratio != 1 else ():
        own, new = config[section], dict[str, Any]()
        for name, value, how in _marked(own):
            if how is Grows.WITH_WIDTH:
                new[name] = _each(value, lambda size: _channels(size, ratio))
            elif how is Grows.AS_HEADS and getattr(own, "key_size", None):
                new[name] = max(round(value * ratio), 1)
            elif how is Grows.AS_HEADS:  # RoPE turns pairs of channels.
                new[name] = _nearest_divisor(width // 2, value * ratio)
            elif how is Grows.AS_GROUPS:
                if "num_heads" not in new:
                    raise UserError(f"{name} grows as groups, so mark a num_heads before it.")
                new[name] = _nearest_divisor(new["num_heads"], value * ratio)
        yield from ((f"{section_name(section)}.{name}", value) for name, value in new.items())


def _wider(blocks: Blocks, config: Experiment, ratio: float) -> Blocks:
    """Grows the settings in the layers' brackets."""

    def wider(spec: LayerSpec) -> LayerSpec:
        own = layer_config(spec, config)
        sections = register.layer[spec.name].sections_used(own)
        grown, settings = dict(_grown(own, sections, ratio)), []
        for key, text in spec.settings:
            names = (f"{section_name(s)}.{key}" for s in sections if key in s.model_fields)
            if (value := grown.get(next(names, key))) is not None:
                text = f"({shown(value)})" if isinstance(value, tuple) else shown(value)
            settings.append((key, text))
        inner = _wider(spec.inner, config, ratio)
        return dataclasses.replace(spec, settings=tuple(settings), inner=inner)

    return tuple(tuple(map(wider, specs)) for specs in blocks)


def _deeper(blocks: Blocks, scale: float) -> Blocks:
    """Repeats the group that fills most of the stack or, if none does, all but its first inputs."""
    first = next((i for i, (spec, *_) in enumerate(blocks) if _is_residual(spec)), len(blocks))
    run = max(find_repeats(blocks, least=2), key=lambda run: len(run) * len(run[0]))
    if len(run) == 1 or 2 * len(run) * len(run[0]) <= len(blocks) - first:
        run = (range(first, len(blocks)),)
    count = max(math.floor(len(run) * scale + 0.5), 1)
    return (
        blocks[: run[0].start] + blocks[run[0].start : run[0].stop] * count + blocks[run[-1].stop :]
    )


def _is_residual(spec: LayerSpec) -> bool:
    return register.layer[spec.name].residual or bool(spec.inner)


def _training(config: Experiment, scale: float, growth: float) -> dict[str, Any]:
    """The batch doubles with the scale, and the rate grows as its root."""
    train = config.train
    batch = train.batch_size * 2.0 ** math.trunc(round(math.log2(scale), 6))
    batch = train.accumulate * max(round(batch / train.accumulate), 1)
    steps, rate = growth * train.batch_size / batch, (batch / train.batch_size) ** 0.5
    return stretched(config, steps) | {
        "train.batch_size": batch,
        **_ramp(config, steps, batch / train.batch_size),
        "train.learning_rate": train.learning_rate * rate,
        "train.weight_decay": train.weight_decay / (rate * steps),
    }


def _mup(config: Experiment) -> dict[str, Any]:
    """Unless the set has chosen, rates follow the width from its own, where muP is derived."""
    model = config.model
    is_derived = config.train.optimizer in FAN_IN_POWERS and model.scale_embeddings
    if model.parametrization != "standard" or not is_derived:
        return {}
    return {"model.parametrization": "mup", "model.base_width": model.hidden_size}


def _active_parameters(config: Experiment) -> int:
    model = abstract_model(config, config.data.expected_vocab_size())
    return model_size(model, config.train.seq_len)["params_active"]


def _marked(section: Section) -> Iterator[tuple[str, Any, Grows]]:
    """Its settings that grow, but for those that are off."""
    for name, field in type(section).model_fields.items():
        for mark in field.metadata:
            if isinstance(mark, Grows) and (value := getattr(section, name)):
                if not np.issubdtype(np.asarray(value).dtype, np.integer):
                    raise UserError(f"{name} is marked with Grows, so it must be a whole number.")
                yield name, value, mark


def _each(value: Any, f: Any) -> Any:
    return tuple(map(f, value)) if isinstance(value, tuple) else f(value)


def _channels(size: int, ratio: float) -> int:
    """A multiple of 8 stays one, for the sake of matmuls and meshes."""
    unit = math.gcd(size, 8)
    return unit * max(round(size * ratio / unit), 1)


def _nearest_divisor(number: int, wanted: float) -> int:
    divisors = (n for n in range(1, max(number, 1) + 1) if not number % n)
    return min(divisors, key=lambda n: abs(math.log(n / wanted)))
