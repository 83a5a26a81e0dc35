"""A plug-in tokenizer that a test can edit."""

import numpy as np

from moe_transformer import register
from moe_transformer.data import Tokenizer


def chars(change=str):
    """Returns a tokenizer of bytes, which first applies `change` to a text."""

    class Chars(Tokenizer):
        vocab_size, end_id = 257, 256

        def encode(self, text):
            return np.array([*change(text).encode()], np.int32)

        def decode(self, ids):
            return bytes(i for i in ids if i < 256).decode(errors="replace")

    return Chars


def install(kind):
    """Makes it the tokenizer `chars`, as another project would. The test restores the registry."""
    register.tokenizer.plug_ins["chars"] = kind
    return kind
