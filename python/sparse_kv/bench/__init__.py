"""Timing the CPU kernels beside the roofline and their peers."""
