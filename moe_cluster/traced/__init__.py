"""What a client and `load` share when they are called inside a JAX program."""
