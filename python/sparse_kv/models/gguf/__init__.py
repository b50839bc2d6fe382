"""Models in GGUF files: finding and reading them, and their configs, tokenizers and weights."""
