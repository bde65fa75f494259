"""What the two clients share: channel settings, errors, deadlines, and cutting an input into requests that fit."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grpc
import numpy as np

from moe_cluster.calls import Inputs, Limits
from moe_cluster.errors import DeadlineExceededError, Error, error_for
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import read_reply, write_request

DEFAULT_TIMEOUT = 300.0
_FOR_EVER = 365 * 86400.0  # gRPC wants a finite time
_ALWAYS_FITS = 64 << 10  # bytes that no server's limits refuse, so that a small call need not ask for them
_ENVELOPE = 1024  # bytes of a request besides its tensors' data


def channel_options(address: str) -> list[tuple[str, Any]]:
    return [
        ("grpc.max_receive_message_length", -1),
        ("grpc.keepalive_time_ms", 20_000),  # a server that vanishes without a word fails its calls too
        ("grpc.max_reconnect_backoff_ms", 2_000),
        ("grpc.use_local_subchannel_pool", 1),  # a new client does not inherit an old one's back-off
        ("grpc.enable_http_proxy", int(not address.startswith(("localhost:", "127.", "[::1]")))),
    ]


def from_rpc(error: Any, address: str) -> Error:
    code, details = error.code().name, error.details() or ""
    return error_for(code, f"{address}: {details}" if code == "UNAVAILABLE" else details)


@contextmanager
def our_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise from_rpc(error, address) from None


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = _FOR_EVER if timeout is None else min(timeout, _FOR_EVER)
        self._end = time.monotonic() + self._timeout

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end

    def left(self) -> float:
        if (seconds := self._end - time.monotonic()) <= 0:
            raise self.error()
        return seconds

    def error(self) -> DeadlineExceededError:
        return DeadlineExceededError(f"no answer within {self._timeout:g} s")


def is_small(inputs: Inputs) -> bool:
    return sum(array.nbytes for array in inputs if array is not None) <= _ALWAYS_FITS


def requests_for(layer: int, inputs: Inputs, limits: Limits | None) -> Iterator[pb.ForwardRequest]:
    """`inputs` are flat. Without `limits`, one request."""
    tokens = len(inputs.x)
    size = tokens
    if limits:
        row_bytes = sum(array[:1].nbytes for array in inputs if array is not None)
        size = min(limits.max_request_tokens, (limits.max_message_bytes - _ENVELOPE) // max(1, row_bytes))
    size = max(1, size)
    for start in range(0, max(1, tokens), size):
        yield write_request(layer, Inputs(*(None if a is None else a[start : start + size] for a in inputs)))  # type: ignore[arg-type]


def joined(replies: Sequence[pb.ForwardReply]) -> np.ndarray:
    parts = [read_reply(reply) for reply in replies]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
