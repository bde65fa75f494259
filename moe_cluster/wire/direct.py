"""The frames of the direct transport, after the handshake. `docs/protocol.md` specifies them."""

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from moe_cluster.calls import Inputs
from moe_cluster.errors import InvalidArgumentError
from moe_cluster.wire.codec import CODES, DTYPES, dtype_code
from moe_cluster.wire.passes import Mark

REQUEST, CANCEL, REPLY, ERROR, WATCH, ROUTES = range(4, 10)  # types of frame
IN_STEP, ORDER, REPORT, STEP, NEWS = range(64, 69)  # These pass only among a front-end and its hosts.

WHOLE = 1 << 16  # A request counts as this many shares. One that is cut across hosts divides them among its parts.
ALONE_AFTER = 2  # losses of its hosts, after which a request has its steps to itself
# Once a client's requests expire in a queue, the oldest would all be answered too late. For this long, those with the
# most time left then go first: its newest, and any that are more patient than the rest.
OVERLOAD_SECONDS = 1.0

_REQUEST = struct.Struct("<iIdQ16sI20sB???I")
_TENSORS = struct.Struct("<4I4B")  # within that: their widths and dtypes
_REPLY = struct.Struct("<dd16sIIB3xI")
_SMALL = 16 << 10  # bytes, which are quicker to copy than to view


class Envelope(NamedTuple):
    """All of a forward request but its rows."""

    layer: int
    timeout: float = 0  # seconds from its arrival; 0 for none
    impatient: bool = False  # It would rather fail than wait for a restart.
    digest: str = ""  # If set, only these weights may answer.
    losses: int = 0  # how often it has lost its hosts
    share: int = WHOLE
    client: int = 0  # Ignored unless the request was relayed.
    mark: Mark = Mark()


class Reply(NamedTuple):
    parts: Sequence[np.ndarray]  # of the answer, in order. They are sent from where they lie.
    queue_seconds: float
    compute_seconds: float
    digest: str
    version: int = 0  # of the whole model

    @property
    def y(self) -> np.ndarray:
        return self.parts[0] if len(self.parts) == 1 else np.concatenate(self.parts)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.parts))


def write_request(envelope: Envelope, inputs: Inputs) -> list[Any]:
    """`inputs` are flat. Large arrays are not copied."""
    widths, codes, parts = [0] * 4, [0] * 4, [b""]
    for index, array in enumerate(inputs):
        if array is not None:
            widths[index], codes[index] = array.shape[1], dtype_code(Inputs._fields[index], array)
            parts.append(raw(array))
    layer, timeout, impatient, digest, losses, share, client, (pass_id, continues, ends) = envelope
    tensors = _TENSORS.pack(*widths, *codes)
    flags = losses, impatient, continues, ends
    parts[0] = _REQUEST.pack(layer, len(inputs.x), timeout, client, digest.encode(), share, tensors, *flags, pass_id)
    return parts


def read_request(payload: Any, client: int | None = None) -> tuple[Envelope, Inputs]:
    """The arrays are views of the payload. `client` is who sent it, unless the request was relayed."""
    if len(payload) < _REQUEST.size:
        raise InvalidArgumentError(f"message: expected a header of {_REQUEST.size} bytes, got {len(payload)}")
    header = _REQUEST.unpack_from(payload)
    layer, tokens, timeout, named, digest, share, tensors, losses, impatient, continues, ends, pass_id = header
    columns, row_bytes = _columns(tensors)
    if len(payload) != _REQUEST.size + tokens * row_bytes:
        expected = _REQUEST.size + tokens * row_bytes
        raise InvalidArgumentError(f"message: expected {expected} bytes for its tensors, got {len(payload)}")
    if not 1 <= share <= WHOLE:
        raise InvalidArgumentError(f"message: expected a share from 1 to {WHOLE}, got {share}")
    arrays: list[Any] = [None] * 4
    for index, width, dtype, offset in columns:
        arrays[index] = np.ndarray((tokens, width), dtype, payload, _REQUEST.size + tokens * offset)
    if client is None:
        client = named
    elif losses > 1:  # Only the relay may count further losses.
        losses = 1
    mark = Mark(pass_id, continues, ends)
    return Envelope(layer, timeout, impatient, _text(digest), losses, share, client, mark), Inputs(*arrays)


def write_reply(reply: Reply) -> list[Any]:
    parts, queue_seconds, compute_seconds, digest, version = reply
    form = reply.tokens, parts[0].shape[1], CODES[parts[0].dtype]
    return [_REPLY.pack(queue_seconds, compute_seconds, digest.encode(), *form, version), *map(raw, parts)]


def read_reply(payload: Any) -> Reply:
    queue_seconds, compute_seconds, digest, tokens, width, code, version = _REPLY.unpack_from(payload)
    y = np.ndarray((tokens, width), DTYPES[code], payload, _REPLY.size)
    return Reply([y], queue_seconds, compute_seconds, _text(digest), version)


def longest_reply(x: np.ndarray) -> int:
    """Bytes, of a reply to these rows or of an error in its place."""
    return x.nbytes + 8192


def joined(replies: Sequence[Reply], at_once: bool) -> Reply | None:
    """The reply to a request whose parts ran at once, or one after another. None if their weights differed."""
    if len(replies) == 1:
        return replies[0]
    parts, queued, computed, digests, versions = zip(*replies, strict=True)
    if len(set(digests)) > 1 or len(set(versions)) > 1:
        return None
    total = max if at_once else sum
    return Reply([*itertools.chain(*parts)], total(queued), total(computed), digests[0], versions[0])


def raw(array: np.ndarray) -> Any:
    """An array's bytes. bfloat16 does not offer the buffer protocol itself."""
    return array.tobytes() if array.nbytes <= _SMALL else array.ravel().view(np.uint8).data


@functools.lru_cache(maxsize=256)
def _columns(tensors: bytes) -> tuple[list[tuple[int, int, np.dtype, int]], int]:
    """For each tensor that is present: its place, width and dtype, and the bytes of a token before it. Then of all."""
    numbers = _TENSORS.unpack(tensors)
    columns, offset = [], 0
    for index, (width, code) in enumerate(zip(numbers[:4], numbers[4:], strict=True)):
        if code or not index:
            if code not in DTYPES:
                raise InvalidArgumentError(f"{Inputs._fields[index]}: expected a known dtype, got {code}")
            columns.append((index, width, DTYPES[code], offset))
            offset += width * DTYPES[code].itemsize
    return columns, offset


def _text(digest: bytes) -> str:
    return digest.rstrip(b"\0").decode("ascii", "replace")
