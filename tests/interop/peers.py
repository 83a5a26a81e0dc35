"""Tiny random models, made and run by transformers.

`python -m tests.interop.peers` writes those in STORED again, with their outputs.
"""

import copy
import shutil
import sys

import numpy as np

from tests.interop.stored import CASES, MODELS, NEW_TOKENS, PROMPT, STORED, TEXT, VOCAB_SIZE

SHARED = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rope_theta": 50.0,
    "rms_norm_eps": 0.01,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def make_tokenizer(adds_start):
    """Mixtral's kind, which adds a start token and a space, or else Qwen's, which adds neither."""
    import tokenizers
    import transformers
    from tokenizers import decoders, normalizers

    made = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    if adds_start:
        made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        made.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)]
        made.decoder = decoders.Sequence(steps)
        made.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 3, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    made.train_from_iterator([TEXT, "and née dog ran.\n"], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, bos_token="<s>", eos_token="</s>"
    )


def save_model(name, folder, tower=None):
    import torch
    import transformers

    case = CASES[name]
    keys = SHARED | copy.deepcopy(case.config)
    if case.model_type == "gemma4_text":  # It has one for each kind of layer.
        del keys["rope_theta"]
    if tower:
        model_type, keys = case.model_type.removesuffix("_text"), {"text_config": keys, **tower}
        config = transformers.AutoConfig.for_model(model_type, **keys)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(case.model_type, **keys)
        model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    with torch.no_grad():  # Norms start as ones, and matrices so small that a mistake could hide.
        for array in model.parameters():
            is_centred = case.model_type.startswith(("qwen3_next", "qwen3_5"))
            array.normal_(array.ndim == 1 and bool(array.any() or not is_centred), 0.3)
        model.to(getattr(torch, case.dtype))
        for module in model.modules():  # As published, it is float32 in any model.
            if hasattr(module, "e_score_correction_bias"):
                module.e_score_correction_bias = 0.3 * torch.randn(
                    len(module.e_score_correction_bias)
                )
            if hasattr(module, "layer_scalar"):
                module.layer_scalar.uniform_(0.5, 1.5)
    model.save_pretrained(
        folder, max_shard_size=case.shard_bytes, save_original_format=not case.fused
    )
    make_tokenizer(case.adds_start).save_pretrained(folder)


def outputs(folder):
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    report["unexpected_keys"] = [k for k in report["unexpected_keys"] if ".visual." not in k]
    assert not any(report.values()), report
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids, prompt = (tokenizer(text, return_tensors="pt").input_ids for text in (TEXT, PROMPT))
    with torch.no_grad():
        logits = model(ids).logits[0]
        whole = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()
    text = tokenizer.decode([i for i in whole if i != tokenizer.eos_token_id])
    before = tokenizer.decode([i for i in prompt[0].tolist() if i != tokenizer.eos_token_id])
    assert text.startswith(before)
    greedy = {"greedy": text.removeprefix(before), "greedy_ids": whole[prompt.shape[1] :]}
    return {"ids": ids[0].numpy(), "logits": logits.numpy(), **greedy}


if __name__ == "__main__":
    for name in sys.argv[1:] or STORED:
        shutil.rmtree(MODELS / name, ignore_errors=True)
        save_model(name, MODELS / name)
        np.savez(MODELS / name / "outputs.npz", **outputs(MODELS / name))
