"""The frames of the direct transport, after the handshake. `docs/protocol.md` specifies them."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from moe_cluster.calls import Inputs
from moe_cluster.errors import InvalidArgumentError
from moe_cluster.wire.codec import DTYPES, dtype_code

REQUEST, CANCEL, REPLY, ERROR, WATCH, ROUTES = range(4, 10)  # types of frame
IN_STEP, ORDER, REPORT, STEP, NEWS = range(64, 69)  # These pass only among a front-end and its hosts.

WHOLE = 1 << 16  # A request counts as this many shares. One that is cut across hosts divides them among its parts.
ALONE_AFTER = 2  # losses of its hosts, after which a request has its steps to itself

_REQUEST = struct.Struct("<iIdQ16sI4I4BB?6x")
_REPLY = struct.Struct("<dd16sIIB7x")
_SMALL = 16 << 10  # bytes, which are quicker to copy than to view


class Envelope(NamedTuple):
    """All of a forward request but its rows."""

    layer: int
    timeout: float = 0  # seconds from its arrival; 0 for none
    impatient: bool = False  # It would rather fail than wait for a restart.
    digest: str = ""  # If set, only these weights may answer.
    losses: int = 0  # how often it has lost its hosts
    share: int = WHOLE
    client: int = 0  # A host believes this only of the front-end.


class Reply(NamedTuple):
    y: np.ndarray
    queue_seconds: float
    compute_seconds: float
    digest: str


def write_request(envelope: Envelope, inputs: Inputs) -> list[Any]:
    """`inputs` are flat. Large arrays are not copied."""
    widths, codes, parts = [0] * 4, [0] * 4, [b""]
    for index, array in enumerate(inputs):
        if array is not None:
            widths[index], codes[index] = array.shape[1], dtype_code(Inputs._fields[index], array)
            parts.append(raw(array))
    layer, timeout, impatient, digest, losses, share, client = envelope
    tokens = len(inputs.x)
    parts[0] = _REQUEST.pack(layer, tokens, timeout, client, digest.encode(), share, *widths, *codes, losses, impatient)
    return parts


def read_request(payload: Any) -> tuple[Envelope, Inputs]:
    """The arrays are views of the payload."""
    if len(payload) < _REQUEST.size:
        raise InvalidArgumentError(f"message: expected a header of {_REQUEST.size} bytes, got {len(payload)}")
    layer, tokens, timeout, client, digest, share, *tensors, losses, impatient = _REQUEST.unpack_from(payload)
    arrays: list[Any] = [None] * 4
    offset = _REQUEST.size
    for index, code in enumerate(tensors[4:]):
        if code or not index:
            arrays[index] = array = _view(Inputs._fields[index], payload, offset, (tokens, tensors[index]), code)
            offset += array.nbytes
    if offset != len(payload):
        raise InvalidArgumentError(f"message: expected {offset} bytes for its tensors, got {len(payload)}")
    if not 1 <= share <= WHOLE:
        raise InvalidArgumentError(f"message: expected a share from 1 to {WHOLE}, got {share}")
    return Envelope(layer, timeout, impatient, _text(digest), losses, share, client), Inputs(*arrays)


def write_reply(reply: Reply) -> list[Any]:
    y, queue_seconds, compute_seconds, digest = reply
    return [_REPLY.pack(queue_seconds, compute_seconds, digest.encode(), *y.shape, dtype_code("y", y)), raw(y)]


def read_reply(payload: Any) -> Reply:
    queue_seconds, compute_seconds, digest, tokens, width, code = _REPLY.unpack_from(payload)
    y = _view("y", payload, _REPLY.size, (tokens, width), code)
    return Reply(y, queue_seconds, compute_seconds, _text(digest))


def longest_reply(x: np.ndarray) -> int:
    """Bytes, of a reply to these rows or of an error in its place."""
    return x.nbytes + 8192


def joined(replies: Sequence[Reply], at_once: bool) -> Reply | None:
    """The reply to a request whose parts ran at once, or one after another. None if their weights differed."""
    if len(replies) == 1:
        return replies[0]
    ys, queued, computed, digests = zip(*replies, strict=True)
    if len(set(digests)) > 1:
        return None
    total = max if at_once else sum
    return Reply(np.concatenate(ys), total(queued), total(computed), digests[0])


def raw(array: np.ndarray) -> Any:
    """An array's bytes. bfloat16 does not offer the buffer protocol itself."""
    return array.tobytes() if array.nbytes <= _SMALL else array.ravel().view(np.uint8).data


def _view(field: str, payload: Any, offset: int, shape: tuple[int, int], code: Any) -> np.ndarray:
    if (dtype := DTYPES.get(code)) is None:
        raise InvalidArgumentError(f"{field}: expected a known dtype, got {code}")
    if (size := shape[0] * shape[1] * dtype.itemsize) > (left := len(payload) - offset):
        raise InvalidArgumentError(f"{field}: expected {size} bytes for {dtype}{list(shape)}, got {left}")
    return np.ndarray(shape, dtype, payload, offset)


def _text(digest: bytes) -> str:
    return digest.rstrip(b"\0").decode("ascii", "replace")
