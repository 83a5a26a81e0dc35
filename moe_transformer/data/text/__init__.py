"""Language modelling on one stream of tokens, made from documents or read from shards."""
