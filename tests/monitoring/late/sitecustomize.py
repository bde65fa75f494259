"""On PYTHONPATH, makes each step reach JAX's process 1 late."""

import sys
import time

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    import jax

    from moe_cluster.serving.channel import HostEnd

    usual = HostEnd.receive

    def receive(channel):
        received = usual(channel)
        time.sleep(0.1 * jax.process_index())
        return received

    HostEnd.receive = receive
