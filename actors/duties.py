"""A host's line in Ray's dashboard. Ray reads it once, as the host starts, so it has only what will not change."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from moe_cluster.actors.gang_spec import GangSpec
from moe_cluster.checkpoint import Model
from moe_cluster.errors import ConfigError
from moe_cluster.planning.chips import Slice
from moe_cluster.spec import Choices, LayerSpec, spell_layers


@dataclass(frozen=True)
class Duties:
    devices: str
    layers: str
    platform: str
    choices: Choices
    specs: frozenset[LayerSpec]

    @classmethod
    def of(cls, gang: GangSpec, model: Model, bundle: Mapping[str, float]) -> "Duties":
        if gang.platform == "cpu":
            devices = _counted(gang.cpu_devices, "CPU device")
        elif isinstance(gang.hosts, Slice):
            devices = _counted(int(bundle["TPU"]), f"{gang.hosts.chip.name} chip")
        elif "GPU" in bundle:
            devices = _counted(int(bundle["GPU"]), "GPU")
        else:
            devices = f"all of its machine's {'GPU' if gang.platform == 'cuda' else 'TPU'}s"
        layers = f"{'layer' if len(model.specs) == 1 else 'layers'} {spell_layers(model.specs)}"
        return cls(devices, layers, gang.platform, gang.runtime.choices, frozenset(model.specs.values()))

    def describe(self) -> str:
        """On the host, since the kernel depends on its processor and its JAX."""
        from moe_cluster.layer.plan import choose_kernel

        names = {self.choices.kernel}
        with suppress(ConfigError):  # Planning raises it again, where the front-end can report it.
            choices = self.choices.pinned(self.platform)
            names = {choose_kernel(spec, choices, self.platform, threads=1)[0].name for spec in self.specs}
        return f"{self.devices}, {self.layers}, kernel {' and '.join(sorted(names))}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
