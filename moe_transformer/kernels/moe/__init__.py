"""`expert_ffn` and its back ends, and the all-to-all that brings tokens to their experts."""
