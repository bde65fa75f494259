"""On PYTHONPATH, hangs every kernel but xla's, and keeps the devices from hosts whose names have the text in BUSY."""

import os
import sys
import time

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    import jax
    import ray

    from moe_cluster.runtime.host import Runtime

    usual_devices, usual_runners = jax.devices, Runtime.runners_on

    def devices(*arguments):
        if os.environ["BUSY"] in ray.get_runtime_context().get_actor_name():
            raise RuntimeError("TPU initialization failed: open(/dev/vfio/0): Device or resource busy")
        return usual_devices(*arguments)

    def runners_on(runtime, *arguments):
        print(repr(ray._private.worker.global_worker.actors[ray.get_runtime_context().actor_id]), file=sys.stderr)
        if runtime.sharding.plan.kernel.name != "xla":
            time.sleep(600)
        return usual_runners(runtime, *arguments)

    jax.devices, Runtime.runners_on = devices, runners_on
