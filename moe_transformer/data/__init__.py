"""Problems, tokenizers and batches, in NumPy only. docs/data.md is the manual."""

from moe_transformer.data import subwords  # noqa: F401 (registers "sentencepiece")
from moe_transformer.data.problem import DataConfig, Dataset, Problem
from moe_transformer.data.reading import read_lines, read_text
from moe_transformer.data.text import TextProblem
from moe_transformer.data.tokenizer import Tokenizer

__all__ = [
    "DataConfig",
    "Dataset",
    "Problem",
    "TextProblem",
    "Tokenizer",
    "read_lines",
    "read_text",
]
