"""Keeps the devices evenly loaded: counts each expert's load, plans placements, and moves experts. It needs no JAX."""
