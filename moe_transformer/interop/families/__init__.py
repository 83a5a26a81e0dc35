"""The built-in families. Their defaults are those of transformers."""

from moe_transformer.interop.families import deepseek, gemma, llama, qwen  # noqa: F401 (they register)
