"""The front end for transformers."""
