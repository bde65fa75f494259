"""How a host is to hold and run a model. The front-end fills this in, so it needs no JAX."""

from dataclasses import dataclass

from moe_cluster.spec import Choices, MeshShape, require_positive


@dataclass(frozen=True)
class RuntimeOptions:
    mesh: MeshShape | None = None  # None: the default for the devices and the model
    choices: Choices = Choices()
    max_batch_tokens: int = 2048
    hosts_on_machine: int = 1  # these share the machine's memory and cores
    spare_slots: int = 0  # on each device, for copies of hot experts
    move_seconds: float | None = None  # that a host may take to build a layer beside the one that it serves

    def __post_init__(self) -> None:
        require_positive(max_batch_tokens=self.max_batch_tokens)
