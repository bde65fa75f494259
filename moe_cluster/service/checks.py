"""Turns a config into what a service needs, and refuses what would fail later, before any wait for weights or hosts."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from moe_cluster.actors.gang_spec import GangSpec
from moe_cluster.balancing.placement_file import Placements
from moe_cluster.checkpoint import Model, ModelOptions, open_model
from moe_cluster.errors import ConfigError
from moe_cluster.planning.layout import choose_path, expert_shards, weight_bytes
from moe_cluster.planning.slots import slots_per_device
from moe_cluster.runtime.memory import require_host_memory
from moe_cluster.runtime.options import RuntimeOptions
from moe_cluster.service.certificate import authority_file, own_certificate
from moe_cluster.service.config import ServiceConfig
from moe_cluster.service.values import is_loopback, require_free_port
from moe_cluster.serving.frontend.access import Access
from moe_cluster.spec import MeshShape
from moe_cluster.transport.credentials import ADMIN_TOKEN_VARIABLE, TOKEN_VARIABLE, Tls, tokens_from

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Checked:
    """A config that has passed, and what was read to check it. It can be sent to another process."""

    config: ServiceConfig
    access: Access
    gang: GangSpec
    placements: dict[int, np.ndarray]  # by layer, from `--placement`

    @property
    def authority(self) -> Path | None:
        """What clients must trust, if the service has made its own certificate."""
        return authority_file() if self.access.tls and not self.config.tls_cert else None


def check(config: ServiceConfig) -> Checked:
    access = access_from(config)
    _require_free_ports(config)
    model = open_served(config)
    mesh = _known_mesh(config, model)
    asked, placements = starting_placements(config, model, mesh)
    runtime = RuntimeOptions(
        asked,
        config.choices,
        config.max_batch_tokens,
        spare_slots=config.spare_slots,
        move_seconds=config.start_timeout,
    )
    gang = GangSpec(
        model,
        _cache_dir(config),
        runtime,
        hosts=config.tpu or config.hosts or 1,
        platform=config.host_platform,
        cpu_devices=config.devices_per_host or 1,
        step_timeout=config.step_timeout,
        start_timeout=config.start_timeout,
        log_level=config.log_level,
        reserves_gpus=config.host_platform == "cuda" and bool(config.ray_address),
    )
    return Checked(config, access, gang, placements)


def open_served(config: ServiceConfig) -> Model:
    """With every header checked."""
    options = ModelOptions(config.layers, config.dtype, config.quantize, config.load_format, config.revision)
    adapter = None if config.adapter is None else str(config.adapter)
    options = replace(options, adapter=adapter, ignored_settings=config.ignore_setting or ())
    return open_model(config.model, options)


def access_from(config: ServiceConfig) -> Access:
    tls = Tls(config.tls_client_ca, config.tls_cert, config.tls_key)
    access = Access(
        tokens_from(config.token_file, TOKEN_VARIABLE),
        tokens_from(config.admin_token_file, ADMIN_TOKEN_VARIABLE),
        None if tls == Tls() else tls,
        config.plaintext_rows,
    )
    tls.read()
    loopback = is_loopback(config.listen)
    if not (loopback or access.knows_its_clients or config.insecure):
        raise ConfigError(
            f"on {config.listen} anyone who reaches the port could use the service: "
            "give --token-file or --tls-client-ca, or add --insecure to allow it"
        )
    if not (loopback or access.tls or config.insecure):
        access = replace(access, tls=own_certificate(config.listen))
    if config.ray_address and os.environ.get("RAY_AUTH_MODE", "").lower() != "token":
        log.warning("RAY_AUTH_MODE is not `token`: anyone who reaches Ray's ports can run code on the hosts")
    return access


def starting_placements(
    config: ServiceConfig, model: Model, mesh: MeshShape | None
) -> tuple[MeshShape | None, dict[int, np.ndarray]]:
    """The mesh to ask for, and the placements. If only the hosts know their devices, they check the file's mesh."""
    if config.placement is None:
        return config.mesh, {}
    saved = Placements.read(Path(config.placement).expanduser())
    mesh = mesh or MeshShape.parse(saved.mesh)
    devices = expert_shards(choose_path(config.backend, config.exchange, mesh)[0], mesh)
    infos = model.layer_infos()
    shapes = {info.layer: (devices, slots_per_device(info.num_experts, devices, config.spare_slots)) for info in infos}
    return mesh, saved.fitted(infos, str(mesh), shapes)


def _require_free_ports(config: ServiceConfig) -> None:
    for flag, port in (
        ("--port", config.port),
        ("--direct-port", config.direct_port),
        ("--health-port", config.health_port or 0),
    ):
        require_free_port(config.listen, port, flag)


def _known_mesh(config: ServiceConfig, model: Model) -> MeshShape | None:
    """Refuses a mesh that the hosts would refuse. Returns None if only they can work it out."""
    if (config.host_platform == "cpu") == bool(config.tpu):  # Only the hosts know how many devices they have.
        return config.mesh
    devices = config.tpu.devices if config.tpu else (config.hosts or 1) * (config.devices_per_host or 1)
    mesh = config.mesh or MeshShape.default(devices, model.first_spec.num_experts)
    if mesh.devices != devices:
        raise ConfigError(f"the mesh {mesh} has {mesh.devices} devices, but the hosts have {devices}")
    backend, _ = choose_path(config.backend, config.exchange, mesh)
    if not config.ray_address:
        sizes = (weight_bytes(spec, backend, mesh, spare_slots=config.spare_slots) for spec in model.specs.values())
        require_host_memory(config.replicas * devices * sum(sizes))
    return mesh


def _cache_dir(config: ServiceConfig) -> str:
    if config.tpu and config.tpu.chips > config.tpu.chips_per_host and not config.cache_dir:
        log.warning("without a --cache-dir that all hosts share, all but one of them compile anew at every restart")
    folder = str(config.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "moe-cluster")
    return folder if "://" in folder else str(Path(folder).expanduser().absolute())
