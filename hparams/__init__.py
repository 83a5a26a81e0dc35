"""The built-in hparam sets. They use the public API only, as a `--user-dir` would."""

from . import attention_lm, published  # noqa: F401 (it registers)
