"""On PYTHONPATH, holds a starting gang for as long as the folder GATES has a file such as `slice0-generation1`."""

import os
import sys
import time
from pathlib import Path

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    import ray

    from moe_cluster.runtime.host import Runtime

    usual = Runtime.require_room

    def require_room(*arguments, **keywords):
        gang = "-".join(ray.get_runtime_context().get_actor_name().split("-")[-3:-1])
        while Path(os.environ["GATES"], gang).exists():
            time.sleep(0.1)
        usual(*arguments, **keywords)

    Runtime.require_room = require_room
