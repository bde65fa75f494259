"""Calls of a client or of `load` from inside a JAX program.

A client's call is a callback to the host. JAX inside a callback can deadlock, so `load`'s experts are traced into the
caller's program instead.
"""
