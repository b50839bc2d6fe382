"""The engine: continuous batching over the one cache, running transformers' own models."""
