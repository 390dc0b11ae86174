"""Measuring memory on CUDA, on a CPU, or on fake tensors."""
