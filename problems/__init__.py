"""The built-in problems. They use only the public API, as a user's plug-in does."""

from . import (  # noqa: F401 (importing registers them)
    arithmetic,
    chat,
    generated,
    images,
    mixture,
    parallel_text,
    preference,
    prompts,
    python_stdlib,
    text_classification,
    text_file,
    tfds,
    tokens,
    unscramble,
)
