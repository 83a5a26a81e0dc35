"""RNNs, LSTMs, and an LSTM that attends."""

from moe_transformer.layers.recurrent import attention_lstm, gated_delta, kda, rnn  # noqa: F401 (they register)
