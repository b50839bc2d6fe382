"""The door for transformers."""
