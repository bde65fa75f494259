"""The native CPU kernel: C++ behind XLA's foreign function interface."""
