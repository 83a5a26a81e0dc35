"""Problems, tokenizers and batches, as NumPy arrays. docs/data.md is the manual."""

from moe_transformer.data import hugging_face, subwords  # noqa: F401 (they register tokenizers)
from moe_transformer.data.examples import ExampleProblem
from moe_transformer.data.images import read_image, write_png
from moe_transformer.data.mixture import MixtureProblem
from moe_transformer.data.packing import shuffled
from moe_transformer.data.problem import Counts, DataConfig, Dataset, Problem
from moe_transformer.data.reading import read_lines, read_text
from moe_transformer.data.sources import Source
from moe_transformer.data.text import TextProblem
from moe_transformer.data.tokenizer import Tokenizer
from moe_transformer.tasks import Image, Label, Task, Text

__all__ = [
    "Counts",
    "DataConfig",
    "Dataset",
    "ExampleProblem",
    "Image",
    "Label",
    "MixtureProblem",
    "Problem",
    "Source",
    "Task",
    "Text",
    "TextProblem",
    "Tokenizer",
    "read_image",
    "read_lines",
    "read_text",
    "shuffled",
    "write_png",
]
