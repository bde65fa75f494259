"""TPU generations and the slices that exist of each. Figures are Google's published peaks, per chip."""

import itertools
import math
from dataclasses import dataclass

from moe_cluster.errors import ConfigError
from moe_cluster.spec import Activations

_FLAT = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_BELOW_A_CUBE = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))


@dataclass(frozen=True)
class Chip:
    name: str
    flops: float  # bfloat16, per second
    hbm_bytes: int
    hbm_bandwidth: float
    ici_bandwidth: float  # all links, both directions
    dimensions: int  # of its torus, with two links each
    most_chips: int
    devices: int = 1  # that JAX sees
    mxu_width: int = 128  # inputs that its matrix unit sums at once
    fast_type: Activations = "int8"  # in which it does twice `flops`

    def slices(self) -> list["Slice"]:
        """From the smallest up; of equal sizes, the most compact first."""
        pod = (16, self.most_chips // (16 * 24), 24)  # a slice of whole cubes must fit inside it
        boxes = itertools.product(*(range(4, side + 1, 4) for side in pod))
        cubes = (sides for sides in boxes if list(sides) == sorted(sides))
        shapes = _FLAT if self.dimensions == 2 else (*_BELOW_A_CUBE, *cubes)
        found = [Slice(self, shape) for shape in shapes if math.prod(shape) <= self.most_chips]
        return sorted(found, key=lambda found: (found.chips, sum(found.shape)))


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v5e", 197e12, 16 << 30, 819e9, 400e9, dimensions=2, most_chips=256),
        Chip("v5p", 459e12, 95 << 30, 2765e9, 1200e9, dimensions=3, most_chips=6144),
        Chip("v6e", 918e12, 32 << 30, 1638e9, 800e9, dimensions=2, most_chips=256, mxu_width=256),
        Chip(
            "v7x",
            2307e12,
            192 << 30,
            7380e9,
            1200e9,
            dimensions=3,
            most_chips=9216,
            devices=2,
            mxu_width=256,
            fast_type="fp8",
        ),
    )
}


@dataclass(frozen=True)
class Machine:
    name: str  # its machine type on GKE
    gbps: float  # of one NIC, each way. Some have two, but a host listens at one address.
    vcpus: int  # two to a core


# By chip, and chips on a host. Those of v5e are shares of the two NICs of 100 Gbit/s that eight chips have.
MACHINES = {
    ("v5e", 1): Machine("ct5lp-hightpu-1t", 25, 24),
    ("v5e", 4): Machine("ct5lp-hightpu-4t", 100, 112),
    ("v5e", 8): Machine("ct5lp-hightpu-8t", 100, 224),
    ("v5p", 4): Machine("ct5p-hightpu-4t", 200, 208),
    ("v6e", 1): Machine("ct6e-standard-1t", 50, 44),
    ("v6e", 4): Machine("ct6e-standard-4t", 200, 180),
    ("v6e", 8): Machine("ct6e-standard-8t", 200, 180),
    ("v7x", 4): Machine("tpu7x-standard-4t", 200, 224),
}


@dataclass(frozen=True)
class Slice:
    chip: Chip
    shape: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> "Slice":
        """From `v6e:4x4`."""
        name, _, topology = text.strip().lower().partition(":")
        chip = CHIPS.get({"v5litepod": "v5e", "tpu7x": "v7x"}.get(name, name))
        if chip is None:
            raise ConfigError(f"a slice is CHIP:TOPOLOGY, as in v6e:4x4, for one of {', '.join(CHIPS)}; got {text!r}")
        for known in chip.slices():
            if known.topology == topology:
                return known
        examples = ", ".join(known.topology for known in chip.slices()[:8])
        raise ConfigError(f"{chip.name} has no topology {topology!r}; its smallest are {examples}")

    @property
    def topology(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    @property
    def devices(self) -> int:
        return self.chips * self.chip.devices

    @property
    def chips_per_host(self) -> int:
        """A 2x4 also comes as two hosts of four."""
        return self.chips if self.chips <= 8 and self.chip.dimensions == 2 else 4

    @property
    def hosts(self) -> int:
        return max(1, self.chips // self.chips_per_host)

    @property
    def machine(self) -> Machine:
        return MACHINES[self.chip.name, self.chips_per_host]

    def __str__(self) -> str:
        return f"{self.chip.name}:{self.topology}"


def chip_of(device_kind: str) -> Chip | None:
    """From what JAX calls a device. None for a chip whose figures are not here."""
    kinds = {"TPU v5 lite": "v5e", "TPU v5e": "v5e", "TPU v5": "v5p", "TPU v5p": "v5p", "TPU v6 lite": "v6e"}
    return CHIPS.get({**kinds, "TPU v6e": "v6e", "TPU7x": "v7x"}.get(device_kind, ""))


def slice_of(device_kind: str, coordinates: list[tuple[int, ...]]) -> Slice | None:
    """From what JAX says of a mesh's devices."""
    chip = chip_of(device_kind)
    sides = tuple(len(set(axis)) for axis in zip(*coordinates, strict=True))
    return Slice(chip, sides[: chip.dimensions]) if chip else None
