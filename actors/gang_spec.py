"""A gang's settings. They have a module of their own, since they are needed before Ray may be imported."""

from dataclasses import dataclass, replace
from importlib.metadata import version

from moe_cluster.checkpoint import Model
from moe_cluster.monitoring.logs import LogLevel
from moe_cluster.planning.chips import Slice
from moe_cluster.runtime.options import RuntimeOptions


@dataclass(frozen=True)
class GangSpec:
    model: Model
    cache_dir: str
    runtime: RuntimeOptions = RuntimeOptions()
    hosts: Slice | int = 1
    platform: str = "cpu"
    cpu_devices: int = 1  # per host, on the CPU platform
    step_timeout: float = 60
    start_timeout: float = 300  # for the hosts to be found, and then for any stage to make progress
    process_ids: tuple[int, ...] | None = None  # by rank. A TPU slice may permute them by itself; this does on a CPU
    log_level: LogLevel = "info"
    reserves_gpus: bool = False  # from a Ray cluster that others may use too

    def with_xla_kernel(self) -> "GangSpec":
        return replace(self, runtime=replace(self.runtime, choices=replace(self.runtime.choices, kernel="xla")))


@dataclass(frozen=True)
class Group:
    """What every member of a JAX group is told."""

    coordinator: str
    size: int
    platform: str
    cpu_devices: int  # per host, on the CPU platform
    cache_dir: str  # only process 0 writes to it, so all hosts must see the same one
    timeout: float


def shares_cache(platform: str) -> bool:
    """From JAX 0.11, a CPU collective hangs if one host compiled its program and another fetched it."""
    return platform != "cpu" or version("jax").startswith("0.10.")
