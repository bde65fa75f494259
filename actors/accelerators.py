"""What a host sets before JAX opens its TPUs or GPUs, and what it says when they do not open."""

import os
import re
import resource
from contextlib import suppress
from pathlib import Path

from moe_cluster.errors import ClusterError, one_line
from moe_cluster.runtime.memory import limit_gpu_memory

_SHARDED_AUTOTUNING = "--xla_gpu_shard_autotuning"
_BUSY = re.compile(r"resource busy|already in use|DEVICE_UNAVAILABLE|busy or unavailable", re.IGNORECASE)
_NOT_LOCKED = re.compile(r"mmap|MAP_DMA|Cannot allocate memory")


class DeviceBusy(ClusterError):
    """Another process has the device, such as a host that is being ended. JAX never tries twice in one process."""


def prepare_environment(platform: str) -> None:
    if platform == "tpu":
        _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
        _hide_tpu_logs_from_ray()
    elif platform == "cuda":
        limit_gpu_memory(is_shared=False)
        # Hosts compile in no fixed order, and some find a program in the cache. With this on, each would wait for
        # the others' share of the timings.
        flags = os.environ.get("XLA_FLAGS", "")
        if _SHARDED_AUTOTUNING not in flags:
            os.environ["XLA_FLAGS"] = f"{flags} {_SHARDED_AUTOTUNING}=false".strip()


def _hide_tpu_logs_from_ray() -> None:
    """Ray copies that folder's files into the front-end's log, and libtpu's links to them. It enters no folder."""
    usual = os.environ.get("TPU_LOG_DIR") or "/tmp/tpu_logs"
    if usual != "disabled":
        with suppress(OSError):  # libtpu could not write there either.
            Path(usual, "moe-cluster").mkdir(parents=True, exist_ok=True)
            os.environ["TPU_LOG_DIR"] = str(Path(usual, "moe-cluster"))


def unusable(platform: str, ip: str, error: Exception) -> ClusterError:
    """From JAX's failure to open the devices."""
    cause = one_line(error).split("(set JAX_PLATFORMS")[0].strip()
    message = f"the host at {ip} has no usable {platform} device: {cause}"
    if _BUSY.search(cause):
        return DeviceBusy(message)
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if platform == "tpu" and _NOT_LOCKED.search(cause) and limit != resource.RLIM_INFINITY:
        remedy = "lift that limit: `ulimit -l unlimited`, Docker's `--ulimit memlock=-1`, or a privileged pod"
        return ClusterError(f"{message}. libtpu needs locked memory, and may have only {limit >> 10:,} KiB; {remedy}")
    return ClusterError(message)
