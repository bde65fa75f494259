"""What the two clients share: a call's deadline and retries, and cutting an input into requests that fit."""

import copy
import logging
import random
import time
from collections.abc import Iterator, Sequence

import numpy as np

from moe_cluster.calls import Inputs, Limits
from moe_cluster.client.servers import Servers
from moe_cluster.errors import DeadlineExceededError, InvalidArgumentError, UnavailableError
from moe_cluster.wire import fp8
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.frames import Frame, read_frame, write_frame

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 300.0
TICK_SECONDS = 0.05  # how late a stream's retry may be, or a deadline that the server does not report
_FOR_EVER = 365 * 86400.0  # gRPC wants a finite time
_ALWAYS_FITS = 64 << 10  # bytes that no server's limits refuse, so that a small call need not ask for them
_ENVELOPE = 1024  # bytes of a request besides its tensors' data
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_WARN_AT = 6  # pauses in a row, which is two or three seconds


class Attempts:
    """The tries of one request, inside its call's deadline."""

    def __init__(self, timeout: float | None, servers: Servers, retries: bool) -> None:
        self._timeout = _FOR_EVER if timeout is None else min(timeout, _FOR_EVER)
        self._end = time.monotonic() + self._timeout
        self._servers, self._retries = servers, retries
        self._failures = 0

    def afresh(self) -> "Attempts":
        """For another request of the same call."""
        other = copy.copy(self)
        other._failures = 0
        return other

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self._end

    def left(self) -> float:
        if (seconds := self._end - time.monotonic()) <= 0:
            raise self.error()
        return seconds

    def error(self) -> DeadlineExceededError:
        return DeadlineExceededError(f"no answer within {self._timeout:g} s")

    @property
    def impatient(self) -> bool:
        """A request looks round for a server that is ready, and only then waits at one."""
        return self._retries and self._servers.has_choice and self._failures <= len(self._servers.addresses)

    def pause_after(self, error: UnavailableError) -> float:
        """Seconds until the next try. Raises `error` if there is to be none."""
        self._failures += 1
        pauses = self._failures - len(self._servers.addresses)  # each address is tried at once
        pause = random.uniform(0.5, 1) * min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(pauses, 10)) * (pauses > 0)
        if not self._retries or time.monotonic() + pause + _FIRST_PAUSE >= self._end:
            raise error
        if pauses == _WARN_AT:
            log.warning("%s; trying until the call's %g s are up", error, self._timeout)
        return pause


class Outgoing:
    """A forward request. Once it has been encoded, its caller may change the arrays."""

    def __init__(self, layer: int, inputs: Inputs, attempts: Attempts) -> None:
        self.attempts, self._layer = attempts, layer
        self._source: Inputs | bytes = inputs

    def encode(self, id: int = 0) -> bytes:
        """For its next try."""
        source, seconds = self._source, self.attempts.left()
        inputs = read_frame(pb.ForwardRequest, source).inputs() if isinstance(source, bytes) else source
        try:
            head = pb.ForwardRequest(
                id=id, layer=self._layer, timeout_seconds=seconds, impatient=self.attempts.impatient
            )
        except (TypeError, ValueError):
            raise InvalidArgumentError(f"layer: expected a layer's number, got {self._layer!r}") from None
        self._source = write_frame(head, {field: a for field, a in inputs._asdict().items() if a is not None})
        return self._source

    def forget(self) -> None:
        """Frees the rows, which a future's callbacks would otherwise keep alive."""
        self._source = b""


def is_small(inputs: Inputs) -> bool:
    return sum(array.nbytes for array in inputs if array is not None) <= _ALWAYS_FITS


def requests_for(layer: int, inputs: Inputs, limits: Limits | None, attempts: Attempts) -> Iterator[Outgoing]:
    """`inputs` are flat. Without `limits`, one request."""
    tokens = len(inputs.x)
    size = tokens
    if limits:
        row_bytes = sum(array[:1].nbytes for array in inputs if array is not None)
        size = min(limits.max_request_tokens, (limits.max_message_bytes - _ENVELOPE) // max(1, row_bytes))
    if tokens <= (size := max(1, size)):
        yield Outgoing(layer, inputs, attempts)
        return
    for start in range(0, tokens, size):
        part = Inputs._make(None if array is None else array[start : start + size] for array in inputs)
        yield Outgoing(layer, part, attempts.afresh())


def for_the_wire(inputs: Inputs, in_fp8: bool) -> Inputs:
    inputs = inputs.flat()
    return inputs._replace(x=fp8.pack(inputs.x)) if in_fp8 else inputs


def joined(replies: Sequence[Frame], dtype: np.dtype) -> np.ndarray:
    parts = [reply.answer() for reply in replies]
    y = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return fp8.unpack(y, dtype) if y.dtype == fp8.FP8 else y
