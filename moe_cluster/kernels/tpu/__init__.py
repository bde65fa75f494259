"""The Pallas kernels: `grouped.py` for a device's local work, and `fused.py` with the exchange built in."""
