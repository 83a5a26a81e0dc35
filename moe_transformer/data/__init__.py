"""Problems, tokenizers and batches, as NumPy arrays. docs/data.md is the manual."""

from moe_transformer.core.tasks import Image, Label, Task, Text
from moe_transformer.data.blends.blend import BlendProblem
from moe_transformer.data.blends.mixture import MixtureProblem
from moe_transformer.data.examples.problem import ExampleProblem, MaskedProblem
from moe_transformer.data.order import shuffled
from moe_transformer.data.problem import Counts, DataConfig, Dataset, DocumentGroup, Problem
from moe_transformer.data.readers.images import read_image, write_png
from moe_transformer.data.readers.text import read_lines, read_text
from moe_transformer.data.shards.files import TokenFile
from moe_transformer.data.source import Source
from moe_transformer.data.text.problem import TextProblem
from moe_transformer.data.text.tokens import TokenProblem
from moe_transformer.data.tokenizers import subwords  # noqa: F401 (it registers a tokenizer)
from moe_transformer.data.tokenizers.chat import ChatTemplate
from moe_transformer.data.tokenizers.completions import encode_completions, encode_prompt
from moe_transformer.data.tokenizers.hugging_face import character_tokenizer
from moe_transformer.data.tokenizers.tokenizer import Tokenizer
from moe_transformer.storage.listings import file_sizes, list_folder, matching_paths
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
    "encode_completions",
    "encode_prompt",
    "file_sizes",
    "list_folder",
    "locate",
    "matching_paths",
    "path_exists",
    "read_image",
    "read_lines",
    "read_text",
    "shuffled",
    "split_pattern",
    "write_png",
]
