"""Kernels that are written once, and the CPU or GPU that runs them."""
