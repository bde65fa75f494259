"""How much memory the devices have, and refusing a model that will not fit before it is loaded."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from moe_cluster.errors import ConfigError

_GPU_SHARE = 0.9  # NCCL and the driver need the rest.
_REMEDY = "serve fewer --layers, --quantize it, or use more or larger hosts (`moe-cluster plan` finds a slice)"


def require_room(bytes_per_device: int, spare: int, devices: Sequence[Any], hosts_on_machine: int) -> None:
    """`devices` are this host's JAX devices. An accelerator must have `spare` bytes left beside the weights."""
    stats = devices[0].memory_stats() or {}
    if "bytes_limit" not in stats:
        require_host_memory(bytes_per_device * len(devices) * hosts_on_machine)
    elif bytes_per_device + spare > (free := stats["bytes_limit"] - stats.get("bytes_in_use", 0)):
        beside = f", and {spare / 2**30:,.1f} GiB for a step's buffers and a moving layer,"
        raise _too_large(bytes_per_device, free, f"each {devices[0].device_kind}", beside)


def require_host_memory(needed: int) -> None:
    free, _ = _host_memory()
    if needed > free:
        raise _too_large(needed, free, "this machine")


def can_spare(needed: int) -> bool:
    """Of this machine's memory. A tenth must stay free, since Ray ends processes when a twentieth is."""
    free, total = _host_memory()
    return needed + total // 10 <= free


def _host_memory() -> tuple[int, int]:
    """Free, and in all."""
    memory = psutil.virtual_memory()
    free = memory.total if sys.platform == "darwin" else memory.available  # macOS keeps little free, and compresses
    with suppress(OSError, KeyError, ValueError):  # a container's limit, where there is one
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        usage = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())
        return min(free, limit - int(usage["anon"])), min(memory.total, limit)
    return free, memory.total


def oom_kills() -> int:
    """How many processes Linux has ended for want of memory. They leave no word of their own."""
    with suppress(OSError, KeyError):
        return int(dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())["oom_kill"])
    return 0


def limit_gpu_memory(is_shared: bool) -> None:
    """Call it before JAX opens a GPU, or it takes three quarters of the memory at once, and never more.

    A process that shares the GPU, as with an engine, takes only what it uses. The user's own settings stay.
    """
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses the two names together.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(_GPU_SHARE))
    if is_shared:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def memory_in_use(devices: Sequence[Any]) -> tuple[int, int]:
    """Bytes on the fullest device, and its limit. CPU devices share their process's memory, which has none: 0."""
    stats = [found for device in devices if (found := device.memory_stats()) and "bytes_in_use" in found]
    if not stats:
        return psutil.Process().memory_info().rss, 0
    return max((found["bytes_in_use"], found.get("bytes_limit", 0)) for found in stats)


def _too_large(needed: int, free: int, where: str, beside: str = "") -> ConfigError:
    sizes = f"its experts need {needed / 2**30:,.1f} GiB{beside} on {where}, which has {free / 2**30:,.1f} GiB free"
    return ConfigError(f"the model does not fit: {sizes}; {_REMEDY}")
