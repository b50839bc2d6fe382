"""Running transformers' own models on the attention backend."""
