"""How the two ends of a direct connection prove themselves to each other, without a token.

A service has a random key. It gives an admitted client a ticket, and a secret that follows from the two. Whoever holds
the key can work the secret out from the ticket. Each end then signs both ends' nonces with it:

    caller:   HELLO      the greeting, its nonce, its ticket, its branch
    listener: CHALLENGE  its nonce, its signature
    caller:   PROOF      its signature

So the secret never travels on a direct connection, and nothing that is seen on one opens another.
"""

import hmac
import secrets
import struct
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

from moe_cluster.transport.frames import Connection

HELLO, CHALLENGE, PROOF = 1, 2, 3  # types of frame
REFUSED = "another program answers there, or it refused the ticket"

_GREETING = b"moe-cluster/1\0\0\0"
_HELLO = struct.Struct("<16s16s16sI")
_TICKET = struct.Struct("<QQ")  # its holder, and when it expires in seconds since 1970
_NONCE_BYTES = 16
_SIZES = {HELLO: _HELLO.size, CHALLENGE: _NONCE_BYTES + 32, PROOF: 32}
_LIFE_SECONDS = 3600

# One end's part. It yields the type of frame that it awaits, and is sent that frame's payload.
# It returns the ticket's holder, or None if the other end is not who it should be.
Script = Generator[int, bytes, int | None]


@dataclass(frozen=True)
class Ticket:
    public: bytes
    secret: bytes = field(repr=False)
    branch: int = 0  # Processes that share a ticket count as separate clients, as they would with their own.

    @classmethod
    def issue(cls, key: bytes, holder: int) -> "Ticket":
        public = _TICKET.pack(holder, int(time.time()) + _LIFE_SECONDS)
        return cls(public, _sign(key, public))


def as_caller(connection: Connection, ticket: Ticket) -> Script:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    connection.send(HELLO, 0, [_HELLO.pack(_GREETING, nonce, ticket.public, ticket.branch)])
    challenge = yield CHALLENGE
    nonces = nonce + challenge[:_NONCE_BYTES]
    if not hmac.compare_digest(challenge[_NONCE_BYTES:], _sign(ticket.secret, b"listener" + nonces)):
        return None
    connection.send(PROOF, 0, [_sign(ticket.secret, b"caller" + nonces)])
    return 0


def as_listener(connection: Connection, key: bytes) -> Script:
    greeting, their_nonce, public, branch = _HELLO.unpack((yield HELLO))
    holder, expiry = _TICKET.unpack(public)
    if greeting != _GREETING or expiry < time.time():
        return None
    secret = _sign(key, public)
    nonce = secrets.token_bytes(_NONCE_BYTES)
    connection.send(CHALLENGE, 0, [nonce + _sign(secret, b"listener" + their_nonce + nonce)])
    proof = yield PROOF
    if not hmac.compare_digest(proof, _sign(secret, b"caller" + their_nonce + nonce)):
        return None
    return int(holder ^ branch << 32)


class Handshake:
    """A connection's first receiver. `done` is given the holder, and must then replace it; or None, on a failure."""

    def __init__(self, connection: Connection, script: Script, done: Callable[[int | None], object]) -> None:
        self._connection = connection
        self._script = script
        self._done = done
        self._awaited = next(script)

    def admits(self, type: int, id: int, size: int) -> bool:
        if type != self._awaited or size != _SIZES[type]:
            self._connection.close()
        return not self._connection.closed

    def receive(self, type: int, id: int, payload: Any) -> None:
        try:
            self._awaited = self._script.send(bytes(payload))
        except StopIteration as end:
            if end.value is None:
                self._connection.close()
            else:
                self._done(end.value)

    def ended(self) -> None:
        self._done(None)


def new_key() -> bytes:
    return secrets.token_bytes(32)


def _sign(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")
