"""Calls of a client or of `load` from inside a JAX program."""
