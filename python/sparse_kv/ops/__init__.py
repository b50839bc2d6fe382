"""Tensor operations in torch, on any device."""
