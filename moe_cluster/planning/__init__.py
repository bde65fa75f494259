"""Sizes and choices that follow from a layer's and a mesh's shape. NumPy only."""
