"""Has the real tools write the files beside it, from `DOCUMENTS`. Run it in .venv-peers.

It was last run with datatrove 0.10.1, datasets 5.2.0 and megatron-core 0.16.1. nanogpt/ is what
nanoGPT's data/shakespeare_char/prepare.py (commit 04aa2f7) made of those documents, joined.
"""

import os
from pathlib import Path

DOCUMENTS = [f"Note {n}: the {'née cat ' * (1 + n % 5)}sat on mat {n * n}.\n" for n in range(40)]

if __name__ == "__main__":
    import datasets
    import numpy as np
    import tokenizers
    import torch
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    os.chdir(Path(__file__).parents[3])
    out, spec = Path("tests/problems/foreign"), "tests/interop/models/olmoe/tokenizer.json"
    coder = tokenizers.Tokenizer.from_file(spec)
    writer = DocumentTokenizer(
        str(out / "datatrove"), spec, eos_token="</s>", shuffle_documents=False
    )
    for rank in range(2):
        writer.run([Document(text, "") for text in DOCUMENTS[20 * rank :][:20]], rank, 2)
    (out / "megatron").mkdir(exist_ok=True)
    for name, dtype in (("narrow", np.uint16), ("wide", np.int32)):
        builder = IndexedDatasetBuilder(str(out / f"megatron/{name}_text_document.bin"), dtype)
        for text in DOCUMENTS:
            ids = [*coder.encode(text, add_special_tokens=False).ids, coder.token_to_id("</s>")]
            builder.add_document(torch.tensor(ids), [len(ids)])
        builder.finalize(str(out / f"megatron/{name}_text_document.idx"))
    table = datasets.Dataset.from_dict({"id": range(40), "text": DOCUMENTS})
    splits = {"train": table.select(range(30)), "validation": table.select(range(30, 40))}
    datasets.DatasetDict(splits).save_to_disk(out / "saved_to_disk")
