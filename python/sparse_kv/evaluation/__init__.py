"""Measuring how far sparse settings move a model from dense attention."""
