"""On PYTHONPATH, makes JAX's process 1 stall before every step of the all-to-all path, and so hang its peers."""

import sys
import time

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    import jax

    from moe_cluster.runtime.runners import XlaRunner

    usual = XlaRunner.start

    def start(runner, step, shards):
        if jax.process_index() == 1 and runner._paths[step.bucket].exchange == "all_to_all":
            time.sleep(600)
        return usual(runner, step, shards)

    XlaRunner.start = start
