"""Between messages and Python values. Nothing is allocated on a message's say-so: tensors are views of its bytes."""

import functools
import math
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError, Message

from moe_cluster.arrays import FLOATS, FP8
from moe_cluster.calls import Description, LayerInfo, Limits, Origin, TensorSample
from moe_cluster.errors import Error, InvalidArgumentError, WeightsChangedError, error_for
from moe_cluster.spec import Routing
from moe_cluster.wire import moe_pb2 as pb

DTYPES: dict[Any, np.dtype] = {
    pb.DTYPE_FLOAT32: FLOATS["float32"],
    pb.DTYPE_FLOAT16: FLOATS["float16"],
    pb.DTYPE_BFLOAT16: FLOATS["bfloat16"],
    pb.DTYPE_INT32: np.dtype(np.int32),
    pb.DTYPE_INT64: np.dtype(np.int64),
    pb.DTYPE_FLOAT8_ROWS: FP8,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
_STATUS_NAMES = {status.value[0]: status.name for status in grpc.StatusCode}
_MOST_DIMENSIONS = 8


def parse(kind: Any, data: Any) -> Any:
    """`data` is what a call's `read` gave."""
    try:
        return kind.FromString(data)
    except (DecodeError, TypeError):
        raise InvalidArgumentError(f"message: expected a {kind.DESCRIPTOR.name} in protobuf's binary form") from None


def dtype_code(field: str, array: np.ndarray) -> Any:
    if (code := CODES.get(array.dtype)) is None:
        expected = "integers" if field == "topk_ids" else "float32, float16 or bfloat16"
        raise InvalidArgumentError(f"{field}: expected {expected}, got {array.dtype}")
    return code


def read_tensor(field: str, tensor: pb.Tensor, data: bytes | memoryview | None = None) -> np.ndarray:
    """`data` stands in for the tensor's own."""
    if len(dimensions := tensor.shape) > _MOST_DIMENSIONS:
        raise InvalidArgumentError(f"{field}: expected at most {_MOST_DIMENSIONS} dimensions, got {len(dimensions)}")
    shape, data = dimensions[:], tensor.data if data is None else data
    dtype, size = _dtype_and_size(field, tensor.dtype, *shape)
    if len(data) != size:
        raise InvalidArgumentError(f"{field}: expected {size} bytes for {dtype}{shape}, got {len(data)}")
    return np.ndarray(shape, dtype, data)


@functools.lru_cache(maxsize=1024)
def _dtype_and_size(field: str, code: Any, *shape: int) -> tuple[np.dtype, int]:
    if (dtype := DTYPES.get(code)) is None:
        raise InvalidArgumentError(f"{field}: expected a known dtype, got {code}")
    # An empty tensor's other dimensions are bounded too, or NumPy would refuse them in words of its own.
    if min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) >= 2**40:
        raise InvalidArgumentError(f"{field}: expected a shape of real sizes, got {list(shape)}")
    return dtype, math.prod(shape) * dtype.itemsize


def error_reply(id: int, error: Error) -> pb.ForwardReply:
    return pb.ForwardReply(id=id, error=write_error(error))


def write_error(error: Error) -> pb.Error:
    return pb.Error(code=grpc.StatusCode[error.code].value[0], message=str(error))


def read_error(error: pb.Error) -> Error:
    """Of a forward request, for which `FAILED_PRECONDITION` has one meaning."""
    code = _STATUS_NAMES.get(error.code, "UNKNOWN")
    return WeightsChangedError(error.message) if code == WeightsChangedError.code else error_for(code, error.message)


def read_description(reply: pb.DescribeReply) -> Description:
    fields = to_dict(reply)
    layers = tuple(LayerInfo(**layer | {"routing": Routing(**layer["routing"])}) for layer in fields["layers"])
    samples = tuple(TensorSample(**one | {"shape": tuple(one["shape"])}) for one in fields["origin"]["samples"])
    return Description(
        reply.model,
        reply.model_type,
        layers,
        tuple(reply.buckets),
        Limits(**fields["limits"]),
        reply.model_fingerprint,
        reply.model_digest,
        Origin(**fields["origin"] | {"samples": samples}),
        reply.updating,
    )


def to_dict(message: Message) -> Any:
    """Every field, by its own name, as `moe_pb2_dicts` types it.

    Protobuf's JSON form would drop zeros and turn 64-bit counts into strings.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, Message):
            return to_dict(value)
        if isinstance(value, str | bytes | int | float):
            return value
        return [to_dict(item) for item in value] if value and isinstance(value[0], Message) else list(value)

    return {field.name: plain(getattr(message, field.name)) for field in message.DESCRIPTOR.fields}
