"""The built-in hparam sets and sweeps. They use the public API only, as a `--user-dir` would."""

from . import (  # noqa: F401 (they register)
    attention_lm,
    bodies,
    classic_aligned,
    classic_image,
    classic_lm,
    classic_transformer,
    designs,
    hybrids,
    published,
    speedrun,
    sweeps,
)
