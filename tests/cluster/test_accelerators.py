"""What a host does for TPUs and GPUs, as far as that shows without one."""

import glob
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

import moe_cluster
from moe_cluster.actors import accelerators
from tests.cluster.test_slices import ray_environment

MEMORY = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE")


@pytest.fixture
def environment(monkeypatch):
    own = {name: value for name, value in os.environ.items() if name not in MEMORY}
    monkeypatch.setattr(os, "environ", own)
    return own


@pytest.mark.parametrize(("given", "share"), [({}, 0.9), ({MEMORY[0]: "0.5"}, 0.5), ({MEMORY[1]: "0.6"}, 0.6)])
def test_a_gpu_host_has_most_of_its_memory_unless_the_user_says(given, share, environment):
    environment |= given
    accelerators.prepare_environment("cuda")
    options = generate_pjrt_gpu_plugin_options()
    assert (options["memory_fraction"], "preallocate" in options) == (share, False)


def test_beside_an_engine_jax_takes_only_the_memory_that_it_uses(tiny, environment):
    moe_cluster.load(tiny.folder, layers=[1], mesh="data=1")
    assert generate_pjrt_gpu_plugin_options()["preallocate"] is False


def test_no_gpu_host_waits_for_anothers_autotuner(environment):
    environment["XLA_FLAGS"] = "--xla_dump_max_hlo_modules=3"
    accelerators.prepare_environment("cuda")
    assert environment["XLA_FLAGS"] == "--xla_dump_max_hlo_modules=3 --xla_gpu_shard_autotuning=false"
    # XLA ends a process that gives it a flag which it does not know.
    subprocess.run([sys.executable, "-c", "import jax; jax.numpy.ones(2) + 1"], env=environment, check=True)


def test_libtpus_logs_lie_where_ray_does_not_look(environment, tmp_path):
    environment["TPU_LOG_DIR"] = str(tmp_path)
    accelerators.prepare_environment("tpu")
    (log := Path(environment["TPU_LOG_DIR"], "tpu_driver.INFO")).touch()
    assert log.is_relative_to(tmp_path)
    assert not any(map(os.path.isfile, glob.glob(f"{tmp_path}/**")))  # as Ray's log monitor searches


@pytest.mark.parametrize(
    ("cause", "limit", "kind", "names_the_limit"),
    [
        ("Couldn't mmap: Resource temporarily unavailable", 65536, moe_cluster.ClusterError, True),
        ("Couldn't mmap: Operation not permitted", resource.RLIM_INFINITY, moe_cluster.ClusterError, False),
        ("No jellyfish device found", 65536, moe_cluster.ClusterError, False),
        ("open(/dev/vfio/0): Device or resource busy", 65536, accelerators.DeviceBusy, False),
        ("ABORTED: The TPU is already in use by process with pid 7", 65536, accelerators.DeviceBusy, False),
    ],
)
def test_why_a_tpu_does_not_open(cause, limit, kind, names_the_limit, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    error = accelerators.unusable("tpu", "192.0.2.1", RuntimeError(f"TPU initialization failed: {cause}"))
    assert (type(error), cause in str(error)) == (kind, True)
    assert ("locked memory, and may have only 64 KiB" in str(error)) == names_the_limit


RESERVE = """
import asyncio, json, ray
from ray.cluster_utils import Cluster
from moe_cluster.actors.reservation import reserve
from moe_cluster.errors import ClusterError

cluster = Cluster()
for gpus in (0, 4):
    cluster.add_node(num_cpus=4, num_gpus=gpus, object_store_memory=80_000_000, dashboard_agent_listen_port=0,
                     include_dashboard=False)
ray.init(cluster.address, log_to_driver=False)

def outcome(hosts, name, seconds):
    try:
        return asyncio.run(reserve(hosts, name, seconds, with_gpus=True)).group.bundle_specs
    except ClusterError as error:
        return str(error)

print(json.dumps([outcome(2, "two", 1), outcome(1, "first", 60), outcome(1, "second", 1)]))
ray.shutdown()
cluster.shutdown()
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_gpu_hosts_reserve_their_nodes_gpus():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        environment = os.environ | ray_environment(Path(home))
        printed = subprocess.check_output([sys.executable, "-c", RESERVE], env=environment, timeout=300)
    too_many, first, second = json.loads(printed.splitlines()[-1])
    assert "has 1 nodes with GPUs, and 2 hosts need one each" in too_many
    assert first == [{"CPU": 1, "GPU": 4}]
    assert "the 4 GPUs of a node" in second


DESCRIBE = """
from jax._src import xla_bridge
from moe_cluster.actors.duties import Duties
from moe_cluster.spec import Choices, ExpertSpec, LayerSpec, Routing

specs = frozenset([LayerSpec(128, 4, Routing(2), ExpertSpec(128))])
print(Duties("4 v6e chips", "layers 3-60", "tpu", Choices(), specs).describe(), xla_bridge.backends_are_initialized())
"""


def test_a_hosts_line_names_its_kernel_without_opening_a_chip():
    printed = subprocess.check_output([sys.executable, "-c", DESCRIBE], text=True)
    assert printed == "4 v6e chips, layers 3-60, kernel pallas False\n"
