"""Every setting of a service. Flags, a config file and `serve`'s keywords all fill in this one class."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, get_args

from moe_cluster.calls import Limits
from moe_cluster.errors import ConfigError
from moe_cluster.monitoring.logs import LogLevel
from moe_cluster.planning.chips import Slice
from moe_cluster.service import values
from moe_cluster.spec import (
    Activations,
    Backend,
    Choices,
    ComputeDtype,
    Exchange,
    LoadFormat,
    MeshShape,
    Quantize,
    key_list,
    layer_list,
)

File = str | os.PathLike[str]


class Flag(NamedTuple):
    """How a setting is parsed, and how `--help` shows it."""

    group: str
    parse: Callable[[str], object]
    metavar: str
    help: str


def _group(name: str) -> Callable[..., Any]:
    def setting(default: object, parse: Any, metavar: str = "", help: str = "") -> Any:
        if isinstance(parse, tuple):
            parse, metavar = values.one_of(parse), "{" + ",".join(parse) + "}"
        return field(default=default, kw_only=True, metadata={"flag": Flag(name, parse, metavar, help)})

    return setting


_model, _layout, _hosts, _front, _access, _balancing = map(
    _group, ("model", "layout", "hosts", "front-end", "access", "rebalancing")
)
_count, _truth, _seconds = values.whole_number(1), values.truth, values.seconds


@dataclass(frozen=True)
class ServiceConfig:
    """Each field is a flag of `moe-cluster serve`, and may also be given as that flag's text."""

    model: str = field(metadata={"flag": Flag("", str, "MODEL", "a Hugging Face name, a folder or an fsspec URL")})
    load_format: LoadFormat = _model("safetensors", get_args(LoadFormat), help="dummy: random weights")
    revision: str | None = _model(None, str, "REVISION", "a branch, tag or commit on Hugging Face; see HF_TOKEN too")
    adapter: File | None = _model(
        None, str, "FOLDER", "a PEFT LoRA to merge into the experts, routers and shared experts"
    )
    ignore_setting: tuple[str, ...] | None = _model(
        None, key_list, "KEY,...", "go on although the model's files have these unknown settings"
    )
    layers: tuple[int, ...] | None = _model(None, layer_list, "0-3,7", "default: every MoE layer")
    dtype: ComputeDtype | None = _model(None, get_args(ComputeDtype), help="to compute in; default: the checkpoint's")
    quantize: Quantize | None = _model(None, get_args(Quantize), help="round float experts to this while loading")
    activations: Activations | None = _model(None, get_args(Activations), help="round rows to this, to multiply faster")

    mesh: MeshShape | None = _layout(None, MeshShape.parse, "AXIS=N,...", "over data, attn_dp, expert and model")
    backend: str = _layout("auto", ("auto", *get_args(Backend)))
    exchange: str = _layout("auto", ("auto", *get_args(Exchange)))
    max_batch_tokens: int = _layout(2048, _count, "N", "in one step")

    hosts: int | None = _hosts(None, _count, "N", "default: 1")
    replicas: int = _hosts(1, _count, "N", "slices, each with these hosts")
    devices_per_host: int | None = _hosts(None, _count, "N", "on the CPU platform; default: 1")
    ray_address: str | None = _hosts(None, str, "ADDRESS", "an existing Ray cluster, instead of an embedded one")
    tpu: Slice | None = _hosts(None, Slice.parse, "CHIP:TOPOLOGY", "a whole slice of that cluster, as v6e:4x4")
    platform: str | None = _hosts(None, ("cpu", "tpu", "cuda"), help="default: tpu with --tpu, else cpu")
    kernel: str = _hosts("auto", str, "KERNEL", "auto, xla, pallas, triton, cpu or cpu:INSTRUCTION_SET")
    threads: int | None = _hosts(None, _count, "N", "of each host's CPU kernel; default: its share of the cores")
    deterministic: bool = _hosts(False, _truth, help="a token's bits do not depend on what shares its step")
    fp8_dispatch: bool = _hosts(False, _truth, help="round rows to FP8 on their way to other devices' experts")
    cache_dir: File | None = _hosts(None, str, "DIR", "for compiled programs and tuning; all hosts must see the same")
    step_timeout: float = _hosts(60.0, _seconds, "SECONDS", "before the hosts are restarted")
    start_timeout: float = _hosts(300.0, _seconds, "SECONDS", "to find hosts, without progress, or to move a layer")
    dashboard: bool = _hosts(True, _truth, help="the embedded cluster's Ray dashboard")
    metrics_port: int = _hosts(0, values.port, "P", "its port for Prometheus; 0: any free one")

    port: int = _front(50051, values.port, "P", "0: any free one")
    direct_port: int = _front(0, values.port, "P", "for the direct transport; 0: any free one")
    ingress_port: int = _front(0, values.port, "P", "each host takes rows on the first free one of 16 from here up")
    health_port: int | None = _front(None, values.port, "P", "health alone, never behind TLS, for probes")
    batching: bool = _front(True, _truth, help="let requests share a step")
    convoys: bool = _front(True, _truth, help="order steps so that engines meet; otherwise in order of arrival")
    drain_timeout: float = _front(30.0, _seconds, "SECONDS", "after SIGTERM")
    max_queued_bytes: int = _front(Limits.max_queued_bytes, values.whole_number(1 << 20), "N")
    log_level: LogLevel = _front("info", get_args(LogLevel), help="of the front-end and the hosts")
    group: str | None = _front(None, str, "NAME", "its front-ends share updates, and keep them in Ray")
    until_stdin_closes: bool = _front(False, _truth, help="stop when the program that started this one ends")

    listen: str = _access("127.0.0.1", values.ip_address, "IP", "beyond loopback it has TLS, and needs a token")
    token_file: File | None = _access(None, str, "FILE", "what clients must send; default: $MOE_CLUSTER_TOKEN")
    admin_token_file: File | None = _access(None, str, "FILE", "for admin calls; default: $MOE_CLUSTER_ADMIN_TOKEN")
    tls_cert: File | None = _access(None, str, "FILE", "the service's certificate chain, in PEM form")
    tls_key: File | None = _access(None, str, "FILE", "and its key")
    tls_client_ca: File | None = _access(None, str, "FILE", "mutual TLS: clients need this authority's certificate")
    insecure: bool = _access(False, _truth, help="beyond loopback, do without a token and without TLS, unless given")
    plaintext_rows: bool = _access(False, _truth, help="rows travel unencrypted, which is quicker; tokens never do")

    spare_slots: int = _balancing(0, values.whole_number(0), "N", "on each device, for copies of hot experts")
    placement: File | None = _balancing(None, str, "FILE", "start from what `rebalance --save` wrote")
    rebalance_above: float | None = _balancing(
        None, values.number_above(1, "a ratio"), "RATIO", "busiest device over the mean; default: only when asked"
    )
    rebalance_interval: float = _balancing(30.0, _seconds, "SECONDS", "between looks at the load")
    rebalance_window: int = _balancing(16384, _count, "TOKENS", "after which a layer's earlier load counts half")

    def __post_init__(self) -> None:
        for setting in fields(self):
            given = getattr(self, setting.name)
            object.__setattr__(self, setting.name, setting.default if given is None else _parse(setting.name, given))
        if not isinstance(self.model, str) or not self.model:
            raise ConfigError("name a MODEL, on the command line or as `model` in the --config file")
        for cause, found in self._conflicts().items():
            if found:
                raise ConfigError(cause)
        self.choices.pinned(self.host_platform)

    @property
    def host_platform(self) -> str:
        return self.platform or ("tpu" if self.tpu else "cpu")

    @property
    def choices(self) -> Choices:
        rounding = self.deterministic, self.fp8_dispatch, self.activations
        return Choices(self.backend, self.exchange, self.kernel, self.threads, *rounding)

    def _conflicts(self) -> dict[str, object]:
        """Each error message, and whether these settings deserve it."""
        platform, embedded = self.host_platform, not self.ray_address
        one_machines_chips = platform != "cpu" and embedded
        ports = [port for port in (self.port, self.direct_port, self.health_port, self.metrics_port) if port]
        why = "an answer's rounding depends on which device computes each expert"
        return {
            "--tpu reserves a slice of a Ray cluster: add --ray-address, or on one TPU VM use --platform tpu": (
                self.tpu and embedded
            ),
            "--group keeps updates in a Ray cluster that outlives the front-end: add --ray-address": (
                self.group and embedded
            ),
            "--tpu decides the number of hosts: leave out --hosts": self.tpu and self.hosts,
            "--metrics-port is for the embedded cluster: give `ray start` its --metrics-export-port": (
                self.metrics_port and not embedded
            ),
            "--devices-per-host is for the CPU platform: a TPU or GPU host uses all of its own": (
                self.devices_per_host and platform != "cpu"
            ),
            "--threads is for the CPU platform": self.threads and platform != "cpu",
            f"one machine's {platform} devices make one host: leave out --hosts": (
                one_machines_chips and (self.hosts or 1) > 1
            ),
            f"one machine's {platform} devices make one replica: add --ray-address": (
                one_machines_chips and self.replicas > 1
            ),
            f"--deterministic excludes --spare-slots: {why}": self.deterministic and self.spare_slots,
            f"--deterministic excludes --rebalance-above: {why}": self.deterministic and self.rebalance_above,
            "--port, --direct-port, --health-port and --metrics-port must differ": len(set(ports)) < len(ports),
        }


FLAGS: dict[str, Flag] = {setting.name: setting.metadata["flag"] for setting in fields(ServiceConfig)}
DEFAULTS: dict[str, object] = {setting.name: setting.default for setting in fields(ServiceConfig)}


def parse_settings(given: Mapping[str, object]) -> dict[str, Any]:
    """Fields of a `ServiceConfig`, from flags' names and values. `no-batching: true` is `batching: false`."""
    settings: dict[str, Any] = {}
    for key, value in given.items():
        name = key.removeprefix("--").replace("-", "_")
        negated = name.startswith("no_") and DEFAULTS.get(name[3:]) is True
        if (name := name[3:] if negated else name) not in FLAGS:
            known = ", ".join(FLAGS).replace("_", "-")
            raise ConfigError(f"unknown setting {name.replace('_', '-')!r}; known: {known}")
        if name in settings:
            raise ConfigError(f"{name.replace('_', '-')} is set twice; keep one")
        if value is not None:
            settings[name] = not _parse(name, value) if negated else _parse(name, value)
    return settings


def _parse(name: str, value: object) -> object:
    try:
        return FLAGS[name].parse(values.spell(value))
    except ConfigError as error:
        raise ConfigError(f"{name.replace('_', '-')}: {error}") from None
