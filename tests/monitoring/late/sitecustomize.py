"""On PYTHONPATH, makes each step start late on JAX's process 1."""

import sys
import time

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    import jax

    from moe_cluster.runtime.host import Runtime

    usual = Runtime.start

    def start(*arguments):
        time.sleep(0.1 * jax.process_index())
        return usual(*arguments)

    Runtime.start = start
