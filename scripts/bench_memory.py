"""Prints the compiler's account of a training step's memory, with and without each saver.

It allocates nothing, so it runs on any machine.
"""

from typing import Any

import moe_transformer as moe
from moe_transformer.core.sharding import make_mesh
from moe_transformer.training.trainer import Trainer

FFN = {"model.layers": "ffn*2", "ffn.hidden_size": 4096}
VOCABULARY = {"model.layers": "ffn*2", "data.vocab_size": 32768}
EXPERTS = {"model": {"layers": "moe*2", "hidden_size": 1024}, "moe.hidden_sizes": 4096}
EXPERTS_SMALL_BATCH = {**EXPERTS, "moe.num_experts": 64, "train.batch_size": 2}
CASES: list[tuple[dict[str, Any], dict[str, Any]]] = [
    *((FFN, {"ffn.chunks": n}) for n in (1, 16)),
    *((VOCABULARY, {"model.output_chunks": n}) for n in (1, 16)),
    *(
        ({"ffn.hidden_size": 256}, {"model.layers": form % n, "model.remat": remat})
        for form, remat in (("ffn*%d", "none"), ("ffn*%d", "full"), ("reversible(ffn*%d)", "none"))
        for n in (8, 64)
    ),
    *(
        (EXPERTS_SMALL_BATCH, {"moe.diet": diet, "train.accumulate": n})
        for diet, n in ((False, 1), (True, 1), (False, 2), (True, 2))
    ),
]


def main() -> None:
    base = moe.hparams("attention_lm_moe_laptop").override({"train.batch_size": 64})
    for shape, settings in CASES:
        config = base.override(shape).override(settings)
        trainer = Trainer(config, config.data.expected_vocab_size(), make_mesh("data=1"))
        memory: Any = trainer.lower().compile().memory_analysis()
        state, temporary = memory.argument_size_in_bytes, memory.temp_size_in_bytes
        each = (state + temporary) / trainer.size["params_total"]
        print(
            f"{settings}: state {state / 2**20:,.0f} MiB, "
            f"temporaries {temporary / 2**20:,.0f} MiB, {each:,.1f} bytes a parameter",
            flush=True,
        )


if __name__ == "__main__":
    main()
