"""Problems, tokenizers and batches, as NumPy arrays. docs/data.md is the manual."""

from moe_transformer.core.tasks import Image, Label, Task, Text
from moe_transformer.data import subwords  # noqa: F401 (it registers a tokenizer)
from moe_transformer.data.blend import BlendProblem
from moe_transformer.data.chat import ChatTemplate
from moe_transformer.data.examples import ExampleProblem, MaskedProblem
from moe_transformer.data.hugging_face import character_tokenizer
from moe_transformer.data.images import read_image, write_png
from moe_transformer.data.mixture import MixtureProblem
from moe_transformer.data.packing import shuffled
from moe_transformer.data.problem import Counts, DataConfig, Dataset, DocumentGroup, Problem
from moe_transformer.data.reading import read_lines, read_text
from moe_transformer.data.sources import Source
from moe_transformer.data.text import TextProblem
from moe_transformer.data.token_files import TokenFile
from moe_transformer.data.tokenizer import Tokenizer
from moe_transformer.data.tokens import TokenProblem
from moe_transformer.storage.listings import file_sizes, list_folder
from moe_transformer.storage.paths import locate, path_exists, split_pattern

__all__ = [
    "BlendProblem",
    "ChatTemplate",
    "Counts",
    "DataConfig",
    "Dataset",
    "DocumentGroup",
    "ExampleProblem",
    "Image",
    "Label",
    "MaskedProblem",
    "MixtureProblem",
    "Problem",
    "Source",
    "Task",
    "Text",
    "TextProblem",
    "TokenFile",
    "TokenProblem",
    "Tokenizer",
    "character_tokenizer",
    "file_sizes",
    "list_folder",
    "locate",
    "path_exists",
    "read_image",
    "read_lines",
    "read_text",
    "shuffled",
    "split_pattern",
    "write_png",
]
