"""A Ray head on loopback, and a node labelled as a v6e 4x4's host for each worker id on standard input.

`ray start` will not do: it refuses to join a cluster that is kept to loopback.
"""

import os
import sys

from ray.cluster_utils import Cluster

usual = {"object_store_memory": 80_000_000, "dashboard_agent_listen_port": 0, "include_dashboard": False}
cluster = Cluster()
cluster.add_node(num_cpus=0, **usual)
print(cluster.address, flush=True)
for line in sys.stdin:
    # Each of these that is missing would be a request to the cloud's metadata server.
    os.environ.update(TPU_ACCELERATOR_TYPE="v6e-16", TPU_TOPOLOGY="4x4", TPU_NAME="fake", TPU_WORKER_ID=line.strip())
    cluster.add_node(num_cpus=2, resources={"TPU": 4}, **usual)
    print("added", flush=True)
cluster.shutdown()
