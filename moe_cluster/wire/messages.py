"""gRPC's forward requests and replies as bytes, with their tensors' data kept out of protobuf.

Protobuf would copy the rows twice on the way in and three times on the way out, and would expand a shape of a hundred
million dimensions before we could count them. So the data are cut out as views, and it parses the few bytes left.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from moe_cluster.calls import Inputs
from moe_cluster.errors import Error, InvalidArgumentError
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import dtype_code, parse, read_error, read_tensor
from moe_cluster.wire.direct import Reply, raw

_SMALL = 32 << 10  # bytes, up to which protobuf's own copies cost less than our Python
_PARSED_WHOLE = 256 << 10  # the same for reading, which takes more Python
_MOST_FIELDS = 64
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_DATA = pb.Tensor.DATA_FIELD_NUMBER
_TENSORS = {
    kind: {f.number: f.name for f in kind.DESCRIPTOR.fields if f.message_type is pb.Tensor.DESCRIPTOR}
    for kind in (pb.ForwardRequest, pb.ForwardReply)
}


class Parsed(NamedTuple):
    message: Any
    data: Mapping[str, memoryview]  # by field, for the tensors whose data are not in the message
    size: int

    def tensor(self, field: str) -> np.ndarray:
        return read_tensor(field, getattr(self.message, field), self.data.get(field))

    def inputs(self) -> Inputs:
        if not self.message.HasField("x"):
            raise InvalidArgumentError("x: expected a tensor, got none")
        return Inputs(**{field: self.tensor(field) for field in Inputs._fields if self.message.HasField(field)})

    def outcome(self) -> Reply | Error:
        """What a `ForwardReply` holds."""
        if (reply := self.message).HasField("error"):
            return read_error(reply.error)
        return Reply(
            [self.tensor("y")], reply.queue_seconds, reply.compute_seconds, reply.weights_digest, reply.version
        )


def write_message(message: Any, tensors: Mapping[str, np.ndarray]) -> bytes:
    """Fills `message`'s tensors in."""
    tails = [_fill(message, field, array.shape, [array]) for field, array in tensors.items()]
    return b"".join([message.SerializeToString(), *itertools.chain(*tails)])


def write_reply(id: int, shape: Sequence[int], reply: Reply) -> bytes:
    parts, queued, computed, digest, version = reply
    message = pb.ForwardReply(id=id, queue_seconds=queued, compute_seconds=computed, weights_digest=digest)
    message.version = version
    tail = _fill(message, "y", shape, parts)
    return b"".join([message.SerializeToString(), *tail])


def _fill(message: Any, field: str, shape: Sequence[int], parts: Sequence[np.ndarray]) -> list[Any]:
    """Returns what must follow the message. Large data do, as a second instance of their field, which parsers merge."""
    tensor = getattr(message, field)
    tensor.dtype = dtype_code(field, parts[0])
    tensor.shape.extend(shape)
    runs = [*map(raw, parts)]
    size = sum(map(len, runs))
    if size <= _SMALL:
        tensor.data = b"".join(runs)
        return []
    inner = _head(_DATA, size)
    return [_head(message.DESCRIPTOR.fields_by_name[field].number, len(inner) + size), inner, *runs]


def read_message(kind: Any, whole: Any) -> Parsed:
    if not isinstance(whole, bytes) or len(whole) <= _PARSED_WHOLE:
        message = parse(kind, whole)
        return Parsed(message, {}, len(whole))
    rest: list[Any] = []
    data = {}
    for number, field, value in _fields(memoryview(whole)):
        if value is None or number not in _TENSORS[kind]:
            rest.append(field)
            continue
        rest.append(_head(number, 0))
        for inner_number, inner, inner_value in _fields(value):
            if inner_number == _DATA and inner_value is not None:
                data[_TENSORS[kind][number]] = inner_value
            else:
                rest += [_head(number, len(inner)), inner]
    if sum(map(len, rest)) > _PARSED_WHOLE:
        raise InvalidArgumentError(f"message: expected at most {_PARSED_WHOLE} bytes besides its tensors' data")
    return Parsed(parse(kind, b"".join(rest)), data, len(whole))


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview | None]]:
    """Each field's number, its bytes, and its value if it is of the kind that has a length."""
    end = 0
    for _ in range(_MOST_FIELDS):
        if (start := end) == len(data):
            return
        tag, at = _read_varint(data, start)
        if tag & 7 in (_VARINT, _DELIMITED):
            size, at = _read_varint(data, at)
            end = at + (size if tag & 7 == _DELIMITED else 0)
        else:
            end = at + {_FIXED64: 8, _FIXED32: 4}.get(tag & 7, len(data))
        if end > len(data):
            break
        yield tag >> 3, data[start:end], data[at:end] if tag & 7 == _DELIMITED else None
    raise InvalidArgumentError(f"message: expected protobuf of fewer than {_MOST_FIELDS} whole fields")


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise InvalidArgumentError("message: expected protobuf, got a number that does not end")


def _head(number: int, size: int) -> bytes:
    """Of a field that has a length. Our tensors' numbers all fit one byte."""
    head = bytearray([number << 3 | _DELIMITED])
    while size >= 128:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size])
