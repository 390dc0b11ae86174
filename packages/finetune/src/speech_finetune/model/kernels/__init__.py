"""Triton kernels for packed batches. They read every length from the device.

Each is registered as an operator, so that torch.compile and dry runs see only its shapes.
"""
