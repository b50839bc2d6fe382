"""Saved caches: the file container, and moving sequences to and from it (docs/format.md)."""
