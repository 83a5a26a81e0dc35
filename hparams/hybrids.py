"""Experts between recurrent layers and beside convolutions, for 2 cores."""

from moe_transformer import Experiment, register

from .attention_lm import attention_lm_moe_laptop
from .bodies import transformer_moe_laptop


@register.hparams
def lstm_moe_laptop() -> Experiment:
    """Experts between two LSTMs, as in Shazeer et al. (2017)."""
    return attention_lm_moe_laptop().override(
        {"model.layers": "lstm,moe,lstm", "train.learning_rate": 1e-2}
    )


@register.hparams
def conformer_moe_laptop() -> Experiment:
    """Causal Conformer blocks, each with experts as its second feed-forward layer."""
    return attention_lm_moe_laptop().override(
        {"model.layers": "(ffn,global,lconv,moe)*2", "ffn.hidden_size": 128, "lconv.kernel": 7}
    )


@register.hparams
def lstm_translation_laptop() -> Experiment:
    """A bidirectional LSTM, and an LSTM that attends to it, each followed by experts."""
    return transformer_moe_laptop().override(
        {
            "model.encoder_layers": "lstm[bidirectional=true,hidden_size=64],moe",
            "model.layers": "attention_lstm,moe",
            "attention_lstm.score": "dot",
            "train": {"steps": 1000, "learning_rate": 6e-3, "warmup_steps": 50},
        }
    )
