"""What a caller sees: the description of the layers, and the rules for a forward call. Shared by every way in."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np

from moe_cluster.arrays import FLOATS, to_numpy
from moe_cluster.errors import InvalidArgumentError
from moe_cluster.spec import SOURCES, LayerSpec, Routing, Source

RowLayout = list[tuple[int, np.dtype]]  # the width and dtype of each of a `Call`'s arrays

_ROUTING_DTYPES = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.float32)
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
    weights_digest: str = ""  # of the router, experts and shared expert as served
    checkpoint_digest: str = ""  # `FORMATS:DIGEST[:ADAPTER]` of the routed experts as stored; empty if random
    latent: int = 0  # if above 0, the size of the rows that go with `topk_ids`, and of their answers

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
class Description:
    model: str
    model_type: str
    layers: tuple[LayerInfo, ...]
    buckets: tuple[int, ...]  # a step is padded to one of these token counts; a larger request takes several steps
    limits: Limits | None = None  # None in this process
    model_fingerprint: str = ""  # the same for all services of one model, whichever of its layers they hold
    earlier_fingerprints: tuple[str, ...] = ()  # of the models that it served before its latest updates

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
        rest = (None if a is None else to_numpy(field, a) for field, a in zip(cls._fields[1:], routing, strict=True))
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
    """A valid call, in the dtypes that the layer takes."""

    layer: int
    source: Source
    arrays: tuple[np.ndarray, ...]  # x, then the logits, or the ids and weights; each is [tokens, ...]

    @property
    def tokens(self) -> int:
        return len(self.arrays[0])

    @classmethod
    def of(cls, layer: int, inputs: Inputs) -> "Call":
        """From what `inputs` gave, with no checks."""
        arrays = tuple(array for array in inputs if array is not None)
        return cls(layer, SOURCES[len(arrays) - 1], arrays)

    def inputs(self) -> Inputs:
        return Inputs(self.arrays[0], None, *self.arrays[1:]) if self.source == "topk" else Inputs(*self.arrays)


def row_layout(info: LayerInfo, source: Source) -> RowLayout:
    float32, top_k = np.dtype(np.float32), info.routing.top_k
    routing: dict[Source, RowLayout] = {
        "router": [],
        "logits": [(info.num_experts + info.routing.zero_experts, float32)],
        "topk": [(top_k, np.dtype(np.int32)), (top_k, float32)],
    }
    width = info.latent if info.latent and source == "topk" else info.hidden
    return [(width, FLOATS[info.dtype]), *routing[source]]


def converted_bytes(inputs: Inputs, info: LayerInfo) -> int:
    """Of the copies that `check_call` makes in the layer's own dtypes."""
    wanted = zip(inputs, (FLOATS[info.dtype], *_ROUTING_DTYPES), strict=True)
    return sum([a.size * dtype.itemsize for a, dtype in wanted if a is not None and a.dtype != dtype])


def check_call(info: LayerInfo, inputs: Inputs) -> Call:
    given = {field: array for field, array in zip(Inputs._fields, inputs.flat(), strict=True) if array is not None}
    source = _SOURCES.get(tuple(given))
    if source is None:
        expected = "router_logits alone, or topk_ids with topk_weights, or none of them"
        raise InvalidArgumentError(f"{', '.join(list(given)[1:])}: expected {expected}")
    if info.routing.by_client and source != "topk":
        raise InvalidArgumentError(
            f"layer {info.layer} needs topk_ids and topk_weights, because {info.routing.by_client}"
        )
    arrays = []
    for (field, array), (width, dtype) in zip(given.items(), row_layout(info, source), strict=True):
        if array.shape[1] != width:
            raise InvalidArgumentError(f"{field}: expected a last dimension of {width}, got {array.shape[1]}")
        if field == "topk_ids":
            _check_ids(array, info.num_experts + info.routing.zero_experts)
        else:
            _check_floats(field, array)
        arrays.append(np.ascontiguousarray(array, dtype))
    return Call(info.layer, source, tuple(arrays))


def router_fingerprint(weight: np.ndarray) -> str:
    """Of `weight[experts, hidden]` rounded to bfloat16, which an engine can work out in whatever dtype it loaded."""
    return hashlib.sha256(np.ascontiguousarray(weight, ml_dtypes.bfloat16).tobytes()).hexdigest()[:16]


def _check_ids(ids: np.ndarray, num_experts: int) -> None:
    if ids.dtype.kind not in "iu":
        raise InvalidArgumentError(f"topk_ids: expected integers, got {ids.dtype}")
    if ids.size and (ids.min() < -1 or ids.max() >= num_experts):
        row, column = np.argwhere((ids < -1) | (ids >= num_experts))[0]
        expected = f"ids from 0 to {num_experts - 1}, or -1 to skip"
        raise InvalidArgumentError(f"topk_ids: expected {expected}, got {ids[row, column]} for token {row}")


def _check_floats(field: str, array: np.ndarray) -> None:
    if array.dtype not in FLOATS.values():
        raise InvalidArgumentError(f"{field}: expected float32, float16 or bfloat16, got {array.dtype}")
    if array.itemsize == 2:  # by the bits: NumPy's own test is some twenty times slower on these types
        exponent = 0x7C00 if array.dtype == np.float16 else 0x7F80
        positive, negative = array.view(np.int16).max(initial=0), array.view(np.uint16).max(initial=0)
        finite = positive < exponent and negative < 0x8000 | exponent
    else:
        finite = np.isfinite(array).all()
    if not finite:
        row, column = np.argwhere(~np.isfinite(array.astype(np.float32)))[0]
        raise InvalidArgumentError(f"{field}: expected finite values, got {array[row, column]} for token {row}")
