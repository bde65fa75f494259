"""Frozen descriptions of a layer and of a mesh. They are hashable, so they can be static under `jax.jit`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, get_args

from moe_cluster.errors import ConfigError
from moe_cluster.formats import WeightFormat, brief_repr, quiet

ComputeDtype = Literal["bfloat16", "float32"]
Backend = Literal["gmm_tp", "gmm_ep", "fused_ep"]
Exchange = Literal["gather", "all_to_all"]
Source = Literal["router", "logits", "topk"]  # who routes: the model, the caller's logits, the caller's ids
Score = Literal["softmax", "sigmoid", "sqrtsoftplus", "sparsemixer"]
GroupScore = Literal["top2_sum", "max"]
ActivationName = Literal["silu", "gelu", "gelu_tanh", "swigluoai", "relu2", "clamp_silu", "silu_clamp", "softcap"]
GatesOn = Literal["output", "input"]
Quantize = Literal["fp8", "int8", "mxfp4", "int4", "nvfp4"]  # what float weights can be rounded to as they load
Activations = Literal["int8", "fp8"]  # what rows can be rounded to before each product
LoadFormat = Literal["safetensors", "dummy"]

SOURCES: tuple[Source, ...] = get_args(Source)
_MOST_LAYERS = 10_000


def key_list(text: str) -> tuple[str, ...]:
    keys = tuple(key.strip() for key in text.split(",") if key.strip())
    if not keys:
        raise ConfigError(f"expected the keys of settings, with commas between them, got {text!r}")
    return keys


def layer_list(text: str) -> tuple[int, ...]:
    layers: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", item)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MOST_LAYERS:
            raise ConfigError(f"expected layers and ranges such as 0-3,7, got {item.strip()!r}")
        layers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return tuple(layers)


def spell_layers(layers: Iterable[int]) -> str:
    """As `layer_list` reads them."""
    numbers = set(layers)
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    return ",".join(
        f"{first}-{last}" if first < last else str(first) for first, last in zip(firsts, lasts, strict=True)
    )


def require_one_of(name: str, value: object, choices: Any) -> None:
    """`choices` is a `Literal` type."""
    if value not in get_args(choices):
        raise ConfigError(f"{name} must be one of {', '.join(get_args(choices))}; got {value!r}")


def require_positive(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or isinstance(value, bool) or value < 1:
            raise ConfigError(f"{name} must be a whole number of at least 1; got {value!r}")


@dataclass(frozen=True)
class Routing:
    """How logits become experts and gates. Ties go to the lower expert id."""

    top_k: int
    score: Score = "softmax"
    select_first: bool = False  # choose on the logits, then score the chosen alone
    renormalize: bool = False  # a token's gates sum to 1, before `scale`
    scale: float = 1.0
    router_bias: bool = False  # added to the logits by the model's router
    selection_bias: bool = False  # added for choosing only; gates do not see it
    groups: int = 1  # equal runs of experts, of which a token may use `top_groups`
    top_groups: int = 1
    group_score: GroupScore = "top2_sum"
    logit_cap: float = quiet(0.0)  # if above 0, logits become cap * tanh(logit / cap)
    jitter: float = quiet(0.0)  # sparsemixer: a gate is a softmax over the logits within twice this share of its own
    zero_experts: int = quiet(0)  # ids after the last expert's, whose output is the token itself
    by_client: str = quiet("")  # why the layer takes only the client's ids and weights; empty if it can route

    __repr__ = brief_repr

    def __post_init__(self) -> None:
        require_positive(top_k=self.top_k, groups=self.groups, top_groups=self.top_groups)
        require_one_of("score", self.score, Score)
        require_one_of("group_score", self.group_score, GroupScore)
        if self.top_groups > self.groups:
            raise ConfigError(f"top_groups ({self.top_groups}) exceeds groups ({self.groups})")
        if not math.isfinite(self.scale) or not all(
            0 <= n < math.inf for n in (self.logit_cap, self.jitter, self.zero_experts)
        ):
            raise ConfigError(f"scale must be finite, and logit_cap, jitter and zero_experts at least 0; got {self}")
        if self.score == "sparsemixer" and (self.select_first or self.selection_bias or self.groups > 1):
            raise ConfigError("sparsemixer has no select_first, selection bias or groups")


@dataclass(frozen=True)
class Activation:
    """`act(gate) * up`, for silu, gelu, gelu_tanh and relu2. The others are, with L for `limit`:

    swigluoai   g * sigmoid(alpha * g) * (clip(up, ±L) + 1), where g is min(gate, L)
    clamp_silu  silu(min(gate, L)) * clip(up, ±L)
    silu_clamp  min(silu(gate), L) * clip(up, ±L)
    softcap     alpha * tanh(gate / alpha) * sigmoid(gate) * L * tanh(up / L)
    """

    name: ActivationName = "silu"
    alpha: float = 1.702
    limit: float = 7.0

    def __post_init__(self) -> None:
        require_one_of("activation", self.name, ActivationName)
        if not (0 < self.alpha < math.inf and self.limit > 0):
            raise ConfigError(f"an activation's alpha and limit must be above 0; got {self.alpha} and {self.limit}")


@dataclass(frozen=True)
class Formats:
    """The weight format of each projection: checkpoints may quantise some and not others."""

    gate: WeightFormat = WeightFormat()
    up: WeightFormat = WeightFormat()
    down: WeightFormat = WeightFormat()

    @classmethod
    def all(cls, format: WeightFormat) -> Formats:
        return cls(format, format, format)

    def __str__(self) -> str:
        return "+".join(dict.fromkeys(map(str, (self.gate, self.up, self.down))))


@dataclass(frozen=True)
class ExpertSpec:
    """One expert: `down(activation(gate(x), up(x)))`, or without a gate `down(activation(up(x), 1))`."""

    width: int
    activation: Activation = Activation()
    bias: bool = False  # on all three projections
    gates_on: GatesOn = "output"
    formats: Formats = Formats()  # without a gate, `formats.gate` is not used
    gated: bool = quiet(True)

    __repr__ = brief_repr

    def __post_init__(self) -> None:
        require_positive(width=self.width)
        require_one_of("gates_on", self.gates_on, GatesOn)
        if not self.gated and self.activation.name not in ("silu", "gelu", "gelu_tanh", "relu2"):
            raise ConfigError(f"the activation {self.activation.name} needs a gate")
        if self.formats.down.reordered:
            raise ConfigError("the down projection cannot be reordered: put the expert's width in its order instead")

    @property
    def used_formats(self) -> tuple[WeightFormat, ...]:
        return (self.formats.gate, self.formats.up, self.formats.down)[not self.gated :]


@dataclass(frozen=True)
class Latent:
    """The routed experts work in a narrower space, between two projections. The router and shared expert do not."""

    size: int
    norm_epsilon: float = 0.0  # if above 0, their weighted sum passes an RMS norm before the second projection

    def __post_init__(self) -> None:
        require_positive(latent_size=self.size)


@dataclass(frozen=True)
class OutputNorm:
    """Each routed expert's output passes an RMS norm before its gate. Then a weight of the expert's own scales it."""

    epsilon: float
    scale_first: bool = False  # instead, 1 + a weight that all experts share scales it before the norm

    def __post_init__(self) -> None:
        if not self.epsilon > 0:
            raise ConfigError(f"a norm's epsilon must be above 0; got {self.epsilon}")


@dataclass(frozen=True)
class LayerSpec:
    """One MoE block. Layers with equal specs share their compiled programs."""

    hidden: int
    num_experts: int
    routing: Routing
    experts: ExpertSpec
    shared: ExpertSpec | None = None  # every token uses it; several are one of their summed width
    shared_gate: bool = False  # scale the shared expert by sigmoid(x . w)
    dtype: ComputeDtype = "bfloat16"
    shared_scale: float = quiet(1.0)
    latent: Latent | None = quiet(None)
    output_norm: OutputNorm | None = quiet(None)

    __repr__ = brief_repr

    @property
    def expert_hidden(self) -> int:
        """The size of the rows that the routed experts take and return."""
        return self.latent.size if self.latent else self.hidden

    @property
    def router_outputs(self) -> int:
        return self.num_experts + self.routing.zero_experts

    def __post_init__(self) -> None:
        require_positive(hidden=self.hidden, num_experts=self.num_experts)
        require_one_of("dtype", self.dtype, ComputeDtype)
        routing = self.routing
        if self.router_outputs % routing.groups:
            raise ConfigError(f"{self.num_experts} experts do not form {routing.groups} equal groups")
        eligible = self.router_outputs // routing.groups * routing.top_groups
        if routing.top_k > eligible:
            raise ConfigError(f"top_k is {routing.top_k}, but a token can choose among only {eligible} experts")
        if self.shared_gate and self.shared is None:
            raise ConfigError("shared_gate needs a shared expert")
        if self.output_norm and (self.latent or self.experts.gates_on == "input"):
            raise ConfigError("output_norm excludes a latent space, and gates on the input")
        if self.latent and routing.zero_experts:
            raise ConfigError("a latent space excludes zero-compute experts")


@dataclass(frozen=True)
class MeshShape:
    """Devices along each mesh axis."""

    data: int = 1
    attn_dp: int = 1
    expert: int = 1
    model: int = 1

    def __post_init__(self) -> None:
        require_positive(**asdict(self))

    @classmethod
    def parse(cls, text: str) -> MeshShape:
        """From `attn_dp=2,model=2`; axes left out are 1."""
        sizes: dict[str, int] = {}
        for item in text.split(","):
            name, _, size = (part.strip() for part in item.partition("="))
            if name not in AXES or name in sizes or not size.isdecimal():
                raise ConfigError(f"bad mesh item {item.strip()!r}: write AXIS=N, once each, for {', '.join(AXES)}")
            sizes[name] = int(size)
        return cls(**sizes)

    @classmethod
    def default(cls, devices: int, num_experts: int) -> MeshShape:
        """Devices go on `attn_dp`, and those beyond the expert count on `model`."""
        attn_dp = max(n for n in range(1, min(devices, num_experts) + 1) if devices % n == 0)
        return cls(attn_dp=attn_dp, model=devices // attn_dp)

    @property
    def devices(self) -> int:
        return math.prod(asdict(self).values())

    @property
    def token_shards(self) -> int:
        return self.data * self.attn_dp

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in asdict(self).items())


AXES = tuple(field.name for field in fields(MeshShape))


@dataclass(frozen=True)
class MeshRoles:
    """Which axes of a mesh play each part, so that a caller's own mesh works too. A part may have none or several."""

    data: tuple[str, ...] = ("data",)
    attn_dp: tuple[str, ...] = ("attn_dp",)
    expert: tuple[str, ...] = ("expert",)
    model: tuple[str, ...] = ("model",)

    @property
    def attn_data(self) -> tuple[str, ...]:
        """Splits tokens as they enter and leave."""
        return self.data + self.attn_dp

    @property
    def token_copies(self) -> tuple[str, ...]:
        """Devices along these axes are handed the same tokens."""
        return self.expert + self.model

    def expert_axes(self, backend: Backend) -> tuple[str, ...]:
        """Splits the experts."""
        return () if backend == "gmm_tp" else self.attn_dp + self.expert

    def tensor_axes(self, backend: Backend) -> tuple[str, ...]:
        """Splits each expert's width."""
        return self.attn_dp + self.expert + self.model if backend == "gmm_tp" else self.model


@dataclass(frozen=True)
class Choices:
    """How to compute a layer. Only the last two change the answer beyond the compute dtype's rounding."""

    backend: str = "auto"
    exchange: str = "auto"
    kernel: str = "auto"
    cores: int | None = None  # this process's share, for the native CPU kernel; None: all that it may use
    deterministic: bool = False  # a token's bits depend on neither its bucket nor what shares it
    fp8_dispatch: bool = False  # rows reach other devices' experts rounded to FP8
    activations: Activations | None = None  # rows are rounded to this, for the hardware's 8-bit multipliers

    def __post_init__(self) -> None:
        if self.cores is not None:
            require_positive(threads=self.cores)
        if self.activations is not None:
            require_one_of("activations", self.activations, Activations)
        if self.kernel not in ("auto", "pallas", "triton", "xla", "cpu") and not self.kernel.startswith("cpu:"):
            known = "auto, pallas, triton, xla, cpu or cpu:INSTRUCTION_SET"
            raise ConfigError(f"kernel must be {known}; got {self.kernel!r}")

    @property
    def allows_xla_kernel(self) -> bool:
        """Whether that may stand in for a kernel that fails. It neither fuses nor rounds, and its bits differ."""
        return self.kernel == "auto" and not (self.backend == "fused_ep" or self.activations or self.deterministic)

    def pinned(self, platform: str) -> Choices:
        """Leaves nothing to `auto` that `deterministic` must fix, and refuses what it cannot hold for."""
        if not self.deterministic:
            return self
        if self.backend == "fused_ep" or self.exchange == "all_to_all":
            raise ConfigError("deterministic needs the gather exchange: an all-to-all sums in rounds that follow skew")
        if self.kernel in ("pallas", "triton"):
            raise ConfigError(f"deterministic needs the cpu or xla kernel: {self.kernel}'s tiles follow the bucket")
        return replace(
            self, exchange="gather", kernel="xla" if self.kernel == "auto" and platform != "cpu" else self.kernel
        )
