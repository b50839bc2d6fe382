"""Attention over the cache, for one forward pass at a time."""
