"""What a caller sees: the description of the layers, and the rules for a forward call. Shared by every way in."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np

from moe_cluster.arrays import FLOATS, FP8, SCALE_BYTES, fetched, to_numpy
from moe_cluster.errors import InvalidArgumentError
from moe_cluster.spec import SOURCES, LayerSpec, Routing, Source

RowLayout = list[tuple[int, np.dtype]]  # the width and dtype of each of a `Call`'s arrays

SAMPLED_ITEMS = 32  # in a `TensorSample`
REQUEST_OVERHEAD = 2048  # bytes that a request counts for besides its own, so that tiny ones are bounded too

_FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)
_ROUTING_DTYPES = _FLOAT32, _INT32, _FLOAT32
_FLOAT_DTYPES = frozenset(FLOATS.values())
_SOURCES: dict[tuple[str, ...], Source] = {
    ("x",): "router",
    ("x", "router_logits"): "logits",
    ("x", "topk_ids", "topk_weights"): "topk",
}


@dataclass(frozen=True)
class LayerInfo:
    layer: int  # the model's own number
    hidden: int
    num_experts: int
    width: int
    routing: Routing
    activation: str
    gates_on: str
    shared_width: int  # 0: no shared expert
    dtype: str  # in which it computes
    weight_format: str
    router_fingerprint: str  # empty for random weights
    weights_digest: str = ""  # of every byte as it is served, and every setting that changes an answer
    checkpoint_digest: str = ""  # `FORMATS:DIGEST[:ADAPTER]` of a sample of the stored experts; empty if random
    latent: int = 0  # if above 0, the size of the rows that go with `topk_ids`, and of their answers
    experts_digest: str = ""  # of every byte of the routed experts as they are served, and of nothing else
    activation_settings: str = ""

    @property
    def router_outputs(self) -> int:
        return self.num_experts + self.routing.zero_experts

    @classmethod
    def of(cls, layer: int, spec: LayerSpec, fingerprint: str = "") -> "LayerInfo":
        experts = spec.experts
        return cls(
            layer=layer,
            hidden=spec.hidden,
            num_experts=spec.num_experts,
            width=experts.width,
            routing=spec.routing,
            activation=experts.activation.name,
            gates_on=experts.gates_on,
            shared_width=spec.shared.width if spec.shared else 0,
            dtype=spec.dtype,
            weight_format=str(experts.formats),
            router_fingerprint=fingerprint,
            activation_settings=f"alpha {experts.activation.alpha:g} and limit {experts.activation.limit:g}",
            latent=spec.latent.size if spec.latent else 0,
        )


@dataclass(frozen=True)
class Limits:
    """Past one of these the service refuses a request. `Client` splits a large input to fit."""

    max_message_bytes: int = 128 << 20
    max_request_tokens: int = 65536
    max_queued_bytes: int = 1 << 30
    max_client_requests: int = 4096
    max_client_streams: int = 64


@dataclass(frozen=True)
class TensorSample:
    """A few values from the middle of a tensor."""

    name: str  # LAYER.NAME_WITHIN_IT; LAYER.router for a served layer's; or the last two words of another's
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    data: bytes


@dataclass(frozen=True)
class Origin:
    """The checkpoint and adapter that were opened. It shows whether someone else has the rest of this model."""

    source: str = ""  # a folder with its links followed, a URL, or a Hugging Face name. Empty for random weights.
    revision: str = ""
    adapter: str = ""
    adapter_digest: str = ""
    engine_needs_adapter: bool = False
    samples: tuple[TensorSample, ...] = dataclasses.field(default=(), repr=False)  # without the adapter

    @property
    def label(self) -> str:
        return f"{self.source}@{self.revision}" if self.revision else self.source or "random weights"

    def __str__(self) -> str:
        return f"{self.label} with the adapter {self.adapter}" if self.adapter else self.label


@dataclass(frozen=True)
class Description:
    model: str
    model_type: str
    layers: tuple[LayerInfo, ...]
    buckets: tuple[int, ...]  # a step is padded to one of these token counts; a larger request takes several steps
    limits: Limits | None = None  # None in this process
    model_fingerprint: str = ""  # the same for all services of one origin, whichever of its layers they hold
    model_digest: str = ""  # of every layer's `weights_digest`
    origin: Origin = Origin()
    updating: bool = False  # A commit is under way, so other front-ends may differ from this one for a moment.

    @property
    def version(self) -> int:
        """As much of the model's digest as every reply carries."""
        return int(self.model_digest[:8] or "0", 16)

    def layer(self, number: int) -> LayerInfo:
        for info in self.layers:
            if info.layer == number:
                return info
        raise InvalidArgumentError(f"layer: expected one of {[info.layer for info in self.layers]}, got {number!r}")


class Receipt(NamedTuple):
    """What a reply says besides its rows."""

    queue_seconds: float  # from the request's arrival until its first step began
    compute_seconds: float
    weights_digest: str


class Experts(Protocol):
    """A `Client`, or what `moe_cluster.load` returns."""

    def describe(self) -> Description: ...

    def forward(
        self, layer: int, x: Any, *, router_logits: Any = None, topk_ids: Any = None, topk_weights: Any = None
    ) -> Any: ...


class Inputs(NamedTuple):
    """A call's arrays as they were given, named as their fields."""

    x: np.ndarray
    router_logits: np.ndarray | None = None
    topk_ids: np.ndarray | None = None
    topk_weights: np.ndarray | None = None

    @classmethod
    def of(cls, x: Any, *routing: Any) -> "Inputs":
        """From arrays of any kind."""
        x, *given = fetched(x, *routing)
        rest = (None if a is None else to_numpy(name, a) for name, a in zip(cls._fields[1:], given, strict=True))
        return cls(to_numpy("x", x), *rest)

    @property
    def nbytes(self) -> int:
        return sum([array.nbytes for array in self if array is not None])

    def rows(self, start: int, stop: int) -> "Inputs":
        """Of flat inputs."""
        if start == 0 and stop >= len(self.x):
            return self
        return Inputs._make(None if array is None else array[start:stop] for array in self)

    def flat(self) -> "Inputs":
        """As `[tokens, ...]`, once the leading dimensions are seen to agree."""
        if self.x.ndim == 2 and all(a is None or a.shape[:-1] == self.x.shape[:1] for a in self[1:]):
            return self
        if self.x.ndim == 0:
            raise InvalidArgumentError("x: expected shape [..., hidden], got a scalar")
        leading = self.x.shape[:-1]
        for field, array in zip(self._fields, self, strict=True):
            if array is not None and (array.ndim == 0 or array.shape[:-1] not in (leading, (math.prod(leading),))):
                raise InvalidArgumentError(
                    f"{field}: expected leading dimensions {list(leading)}, as x has, got shape {list(array.shape)}"
                )
        return Inputs(*(None if a is None else a.reshape(math.prod(leading), a.shape[-1]) for a in self))  # type: ignore[arg-type]


class Call(NamedTuple):
    """A call whose shapes and dtypes are valid. `x` is as it was given, and the routing is as the layer takes it."""

    layer: int
    source: Source
    arrays: tuple[np.ndarray, ...]  # x, then the logits, or the ids and weights; each is [tokens, ...]

    @property
    def tokens(self) -> int:
        return len(self.arrays[0])

    @classmethod
    def of(cls, layer: int, inputs: Inputs) -> "Call":
        """From what `inputs` gave, with no checks."""
        return cls.of_arrays(layer, [array for array in inputs if array is not None])

    @classmethod
    def of_arrays(cls, layer: int, arrays: Sequence[np.ndarray]) -> "Call":
        return cls(layer, SOURCES[len(arrays) - 1], tuple(arrays))

    def inputs(self) -> Inputs:
        return Inputs(self.arrays[0], None, *self.arrays[1:]) if self.source == "topk" else Inputs(*self.arrays)


def successors(layers: Sequence[int]) -> dict[int, int]:
    """The layer that an engine calls after each."""
    return dict(zip(layers, [*layers[1:], *layers[:1]], strict=True))


def row_layout(info: LayerInfo, source: Source) -> RowLayout:
    if source == "topk":
        top_k = info.routing.top_k
        return [(info.latent or info.hidden, FLOATS[info.dtype]), (top_k, _INT32), (top_k, _FLOAT32)]
    x = info.hidden, FLOATS[info.dtype]
    return [x, (info.router_outputs, _FLOAT32)] if source == "logits" else [x]


def converted_bytes(inputs: Inputs) -> int:
    """Of the copies that `check_call` makes of the routing."""
    wanted = zip(inputs[1:], _ROUTING_DTYPES, strict=True)
    return sum([array.size * dtype.itemsize for array, dtype in wanted if array is not None and array.dtype != dtype])


def check_call(info: LayerInfo, inputs: Inputs, may_be_fp8: bool = False) -> Call:
    """Checks shapes and dtypes, and reads no row: the step itself flags those that hold a bad value."""
    inputs = inputs.flat()
    fields = tuple([field for field, array in zip(Inputs._fields, inputs, strict=True) if array is not None])
    source = _SOURCES.get(fields)
    if source is None:
        expected = "router_logits alone, or topk_ids with topk_weights, or none of them"
        raise InvalidArgumentError(f"{', '.join(fields[1:])}: expected {expected}")
    if info.routing.by_client and source != "topk":
        raise InvalidArgumentError(
            f"layer {info.layer} needs topk_ids and topk_weights, because {info.routing.by_client}"
        )
    arrays = []
    for field, (width, dtype) in zip(fields, row_layout(info, source), strict=True):
        array = getattr(inputs, field)
        in_fp8 = may_be_fp8 and field == "x" and array.dtype == FP8
        if array.shape[1] != width + SCALE_BYTES * in_fp8:
            got = array.shape[1] - SCALE_BYTES * in_fp8
            raise InvalidArgumentError(f"{field}: expected a last dimension of {width}, got {got}")
        if array.dtype != dtype and not in_fp8:
            array = _converted(field, array, dtype, info)
        arrays.append(np.ascontiguousarray(array))
    return Call(info.layer, source, tuple(arrays))


def check_ids(ids: np.ndarray, info: LayerInfo, first_token: int = 0) -> None:
    if ids.size and (ids.min() < -1 or ids.max() >= info.router_outputs):
        row, column = np.argwhere((ids < -1) | (ids >= info.router_outputs))[0]
        expected = f"ids from 0 to {info.router_outputs - 1}, or -1 to skip"
        token = first_token + row
        raise InvalidArgumentError(f"topk_ids: expected {expected}, got {ids[row, column]} for token {token}")


def digest_model(digests: Mapping[int, str]) -> str:
    """From each layer's."""
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()[:16]


def router_fingerprint(weight: np.ndarray) -> str:
    """Of `weight[experts, hidden]` rounded to bfloat16, which an engine can work out in whatever dtype it loaded."""
    return hashlib.sha256(np.ascontiguousarray(weight, ml_dtypes.bfloat16).tobytes()).hexdigest()[:16]


def _converted(field: str, array: np.ndarray, dtype: np.dtype, info: LayerInfo) -> np.ndarray:
    if field == "topk_ids":
        if array.dtype.kind not in "iu":
            raise InvalidArgumentError(f"topk_ids: expected integers, got {array.dtype}")
        check_ids(array, info)  # Narrowing could turn a bad id into a good one.
    elif array.dtype not in _FLOAT_DTYPES:
        raise InvalidArgumentError(f"{field}: expected float32, float16 or bfloat16, got {array.dtype}")
    return array if field == "x" else array.astype(dtype)
