"""The built-in problems. They use only the public API, as a user's plug-in does."""

from . import python_stdlib, text_file  # noqa: F401 (importing registers them)
