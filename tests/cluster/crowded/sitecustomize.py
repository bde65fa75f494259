"""On PYTHONPATH, leaves the hosts no room for new weights while the file that $CROWDED names exists."""

import os
import sys

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    from moe_cluster.runtime import memory

    memory.can_spare = lambda _: not os.path.exists(os.environ["CROWDED"])
