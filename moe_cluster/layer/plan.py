"""The static plan: everything that decides a layer's compiled program, checked once."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moe_cluster.errors import ConfigError
from moe_cluster.kernels.contract import Kernel
from moe_cluster.kernels.cpu.native import NativeKernel
from moe_cluster.kernels.select import is_pallas, select_kernel
from moe_cluster.kernels.tpu.versions import check_interpreter_threads
from moe_cluster.kernels.xla import XlaKernel
from moe_cluster.planning import layout
from moe_cluster.planning.chips import chip_of
from moe_cluster.planning.rounding import why_not_on_cpu, why_not_on_tpu
from moe_cluster.planning.slots import default_placement, has_spare_slots, slots_per_device
from moe_cluster.spec import AXES, Activations, Backend, Choices, Exchange, LayerSpec, MeshRoles, MeshShape

log = logging.getLogger(__name__)

_PINNED_TILE_ROWS = 32


@dataclass(frozen=True)
class Plan:
    """Build one with `make_plan`.

    With one kernel, `gmm_ep` and `fused_ep` take the same weights, so `dataclasses.replace` can switch between them.
    """

    spec: LayerSpec
    mesh: Mesh
    roles: MeshRoles
    backend: Backend
    exchange: Exchange
    kernel: Kernel
    spare_slots: int = 0  # on each device, for copies of hot experts
    deterministic: bool = False
    fp8_dispatch: bool = False
    cores: int | None = None  # that this process's CPU devices share

    def __post_init__(self) -> None:
        if not isinstance(self.spare_slots, int) or self.spare_slots < 0:
            raise ConfigError(f"spare_slots must be a whole number of at least 0; got {self.spare_slots!r}")
        if self.deterministic and self.spare_slots:
            raise ConfigError("deterministic excludes spare slots: which copy a token meets depends on its step")
        layout.choose_path(self.backend, self.exchange, self.shape)
        if self.backend == "fused_ep" and self.fp8_dispatch:
            raise ConfigError("fused_ep sends rows in the compute dtype; for an FP8 dispatch, use gmm_ep")
        if self.fp8_dispatch and self.spec.latent:
            raise ConfigError("latent experts are sent narrow rows already, and take no FP8 dispatch; leave it out")
        if self.backend == "fused_ep" and not is_pallas(self.kernel):
            raise ConfigError(f"fused_ep is a Pallas kernel, and cannot use the {self.kernel.name} kernel")
        if self.interpreted and len({device.process_index for device in self.mesh.devices.flat}) > 1:
            raise ConfigError(
                "off TPU, Pallas kernels run in an interpreter that cannot span processes: "
                "put all devices on one host, or use gmm_ep or gmm_tp with the default kernel"
            )

    @property
    def interpreted(self) -> bool:
        """Whether this runs in Pallas's interpreter, whose speed means nothing."""
        return is_pallas(self.kernel) and self.kernel.interpreted

    @property
    def shape(self) -> MeshShape:
        return _shape(self.mesh, self.roles)

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    @property
    def expert_axes(self) -> tuple[str, ...]:
        return self.roles.expert_axes(self.backend)

    @property
    def tensor_axes(self) -> tuple[str, ...]:
        return self.roles.tensor_axes(self.backend)

    @property
    def slots_per_device(self) -> int:
        return slots_per_device(self.spec.num_experts, self.size(self.expert_axes), self.spare_slots)

    @property
    def num_slots(self) -> int:
        return self.slots_per_device * self.size(self.expert_axes)

    @property
    def has_copies(self) -> bool:
        """Whether an expert may sit in several slots."""
        return has_spare_slots(self.spec.num_experts, self.size(self.expert_axes), self.num_slots)

    @property
    def default_placement(self) -> np.ndarray:
        return default_placement(self.spec.num_experts, self.size(self.expert_axes), self.spare_slots)

    @property
    def token_sharding(self) -> NamedSharding:
        """`ATTN_DATA`: how tokens enter and leave."""
        return NamedSharding(self.mesh, PartitionSpec(self.roles.attn_data))

    def size(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def split(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        """Those of `axes` that hold more than one device: the others need no collective."""
        return tuple(axis for axis in axes if self.mesh.shape[axis] > 1)


def make_mesh(shape: MeshShape, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """A mesh with the standard axes, over `devices` (default: all) in an order that suits their links."""
    devices = jax.devices() if devices is None else devices
    if shape.devices != len(devices):
        raise ConfigError(f"the mesh {shape} has {shape.devices} devices, but the hosts have {len(devices)}")
    sizes = tuple(asdict(shape).values())
    return Mesh(mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True), AXES)


def make_plan(
    spec: LayerSpec, mesh: Mesh, choices: Choices = Choices(), roles: MeshRoles = MeshRoles(), spare_slots: int = 0
) -> Plan:
    """Resolves `auto`, and refuses what no path can honour."""
    named = [axis for axes in asdict(roles).values() for axis in axes]
    if len(set(named)) < len(named) or not set(named) <= set(mesh.axis_names):
        raise ConfigError(f"roles must name distinct axes of the mesh {mesh.axis_names}; got {roles}")
    first = mesh.devices.flat[0]
    choices = choices.pinned(first.platform)
    backend, exchange = layout.choose_path(choices.backend, choices.exchange, _shape(mesh, roles))
    local_devices = sum(device.process_index == first.process_index for device in mesh.devices.flat)
    cores = choices.cores or layout.usable_cores()
    threads = max(1, cores // local_devices)
    kernel, warning = choose_kernel(spec, choices, first.platform, threads)
    if warning:
        log.warning("%s", warning)
    if choices.deterministic and isinstance(kernel, XlaKernel):
        kernel = XlaKernel(tile_rows=_PINNED_TILE_ROWS)
    rounding = choices.deterministic, choices.fp8_dispatch
    plan = Plan(spec, mesh, roles, backend, exchange, kernel, spare_slots, *rounding, cores)
    if plan.interpreted:
        check_interpreter_threads(mesh.size, layout.visible_cores())
        log.warning("there is no TPU, so %s runs in Pallas's interpreter: very slowly, and for checking only", backend)
    return round_activations([plan], choices.activations)[0]


def choose_kernel(spec: LayerSpec, choices: Choices, platform: str, threads: int) -> tuple[Kernel, str]:
    """Also a warning, if `auto` has had to pass over the platform's own kernel."""
    name = "pallas" if choices.backend == "fused_ep" and choices.kernel == "auto" else choices.kernel
    kernel = select_kernel(name, platform, threads)
    experts = [spec.experts, *([spec.shared] if spec.shared else [])]
    foreign = [format for expert in experts for format in vars(expert.formats).values() if not kernel.decodes(format)]
    if not foreign:
        return kernel, ""
    if name != "auto":
        raise ConfigError(f"the {kernel.name} kernel cannot decode {foreign[0]}; use the xla kernel, with gmm_ep")
    return XlaKernel(), f"the {kernel.name} kernel cannot decode {foreign[0]}, so the slower xla kernel serves"


def round_activations(plans: Sequence[Plan], activations: Activations | None) -> list[Plan]:
    """Rounds rows to `activations` in those of a model's plans whose weights allow it. Refuses if none do."""
    if activations is None:
        return list(plans)
    rounded, reasons = [], []
    for plan in plans:
        kernel, formats = plan.kernel, plan.spec.experts.used_formats
        why: str | None = f"the {kernel.name} kernel has no 8-bit arithmetic; the cpu and pallas kernels have"
        if isinstance(kernel, NativeKernel) or is_pallas(kernel):
            chip = chip_of(plan.mesh.devices.flat[0].device_kind)
            on_cpu = isinstance(kernel, NativeKernel)
            why = why_not_on_cpu(activations, formats) if on_cpu else why_not_on_tpu(activations, formats, chip)
            kernel = replace(kernel, activations=activations)
        rounded.append(plan if why else replace(plan, kernel=kernel))
        reasons += [why] if why else []
    if len(reasons) == len(plans):
        raise ConfigError(f"--activations {activations} cannot be used: {reasons[0]}")
    if reasons:
        log.warning("some layers do without --activations %s: %s", activations, reasons[0])
    return rounded


def _shape(mesh: Mesh, roles: MeshRoles) -> MeshShape:
    return MeshShape(**{role: math.prod(mesh.shape[axis] for axis in axes) for role, axes in asdict(roles).items()})
