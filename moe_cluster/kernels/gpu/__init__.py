"""The GPU kernel, in Triton. `grouped.py` is its JAX side, and `product.py` the program that the GPU runs."""
