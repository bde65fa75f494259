"""What a gang is to be. Apart from the gang itself, since it is needed before Ray may be imported."""

from dataclasses import dataclass

from moe_cluster.checkpoint import Model
from moe_cluster.engine import EngineOptions
from moe_cluster.planning.chips import Slice


@dataclass(frozen=True)
class GangSpec:
    model: Model
    cache_dir: str
    engine: EngineOptions = EngineOptions()
    hosts: Slice | int = 1
    platform: str = "cpu"
    cpu_devices: int = 1  # per host, on the CPU platform
    step_timeout: float = 60
    start_timeout: float = 300  # for the hosts to be found, and then for any stage to make progress
    process_ids: tuple[int, ...] | None = None  # by rank. A TPU slice may permute them by itself; this does on a CPU
