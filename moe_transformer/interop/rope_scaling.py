"""The `rope_scaling` of a config.json, to our settings and back."""

import math
from typing import Annotated, Any, Literal

import pydantic
from pydantic import NonNegativeFloat, PositiveFloat

from moe_transformer.core.config import Count
from moe_transformer.layers.attention.rope import yarn_gain


class RopeScaling(pydantic.BaseModel, frozen=True, allow_inf_nan=False, extra="forbid"):
    rope_type: Literal["default", "linear", "yarn", "llama3"]
    factor: Annotated[float, pydantic.Field(ge=1)] | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_slow: NonNegativeFloat | None = None
    beta_fast: NonNegativeFloat | None = None
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None

    @pydantic.model_validator(mode="after")
    def _has_a_factor(self) -> "RopeScaling":
        if self.rope_type != "default" and "factor" not in self.model_fields_set:
            raise ValueError("it needs a factor")
        return self

    def settings(self, longest: int, latent_size: int | None) -> dict[str, Any]:
        """Those of the section `attention`. `latent_size` is that of a head of latent attention."""
        if self.rope_type == "default":
            return {}
        length = self.original_max_position_embeddings or longest
        factor = self.factor or longest / length
        own: dict[str, Any] = {"scaling": self.rope_type, "factor": factor, "length": length}
        if self.rope_type == "llama3":
            own |= {"slow_turns": self.low_freq_factor, "fast_turns": self.high_freq_factor}
        whole = yarn_gain(factor, self.mscale_all_dim or 0)
        if self.rope_type == "yarn":
            gain = self.mscale and self.mscale_all_dim and yarn_gain(factor, self.mscale) / whole
            own |= {"slow_turns": self.beta_slow or 1, "fast_turns": self.beta_fast or 32}
            own |= {"truncate": self.truncate, "gain": self.attention_factor or gain or None}
        scale = {"scale": whole**2 / latent_size**0.5} if latent_size and whole != 1 else {}
        return {f"rotary_{name}": value for name, value in own.items()} | scale


def nearest_rope_scaling(ours: dict[str, Any], latent_size: int | None) -> dict[str, Any] | None:
    """Of flat settings, in which none is left to its default."""
    own = {key.removeprefix("attention.rotary_"): value for key, value in ours.items()}
    if not own.get("scaling"):
        return None
    keys = {"rope_type": own["scaling"], "factor": (factor := own["factor"])}
    if own["scaling"] == "linear":
        return keys
    keys["original_max_position_embeddings"] = own["length"]
    if own["scaling"] == "llama3":
        return keys | {"low_freq_factor": own["slow_turns"], "high_freq_factor": own["fast_turns"]}
    keys |= {"beta_slow": own["slow_turns"], "beta_fast": own["fast_turns"]}
    keys |= {} if own["truncate"] else {"truncate": False}
    whole = (ours["attention.scale"] * latent_size**0.5) ** 0.5 if latent_size else 1
    if factor > 1 and min(whole, whole * own["gain"]) > 1 + 1e-9:
        gains = {"mscale": whole * own["gain"], "mscale_all_dim": whole}
        return keys | {name: rounded((g - 1) / 0.1 / math.log(factor)) for name, g in gains.items()}
    is_usual = math.isclose(own["gain"], yarn_gain(factor))
    return keys if is_usual else keys | {"attention_factor": own["gain"]}


def rounded(value: float) -> float:
    """Without what converting it there and back has added."""
    return float(f"{value:.12g}")
