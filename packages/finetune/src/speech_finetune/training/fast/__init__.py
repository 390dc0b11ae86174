"""The fast path: steps of one shape, with Triton kernels, compiled layers and a CUDA graph.

Each technique has its own file, and is applied to the model from outside. `step.py` joins them.
"""
