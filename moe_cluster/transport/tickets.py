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
from dataclasses import dataclass, field

HELLO, CHALLENGE, PROOF = 1, 2, 3  # types of frame
LONGEST_FRAME = 64  # bytes, of any of them

_GREETING = b"moe-cluster/1\0\0\0"
_TICKET = struct.Struct("<QQ")  # its holder, and when it expires in seconds since 1970
_NONCE_BYTES, _BRANCH_BYTES = 16, 4
_LIFE_SECONDS = 3600


class Refused(ConnectionError):
    """The other end is not who it should be."""


@dataclass(frozen=True)
class Pass:
    ticket: bytes
    secret: bytes = field(repr=False)
    branch: int = 0  # Processes that share a ticket count as separate clients, as they would with their own.

    @classmethod
    def issue(cls, key: bytes, holder: int) -> "Pass":
        ticket = _TICKET.pack(holder, int(time.time()) + _LIFE_SECONDS)
        return cls(ticket, _sign(key, ticket))


class Greeting:
    """The caller's side of one handshake."""

    def __init__(self, own: Pass) -> None:
        self._secret, self._nonce = own.secret, secrets.token_bytes(_NONCE_BYTES)
        self.hello = _GREETING + self._nonce + own.ticket + own.branch.to_bytes(_BRANCH_BYTES, "little")

    def proof(self, challenge: bytes) -> bytes:
        nonces = self._nonce + challenge[:_NONCE_BYTES]
        if not hmac.compare_digest(challenge[_NONCE_BYTES:], _sign(self._secret, b"listener" + nonces)):
            raise Refused("another program answers there")
        return _sign(self._secret, b"caller" + nonces)


class Challenge:
    """The listener's side."""

    def __init__(self, key: bytes, hello: bytes) -> None:
        hello, branch = hello[:-_BRANCH_BYTES], int.from_bytes(hello[-_BRANCH_BYTES:], "little")
        theirs, ticket = hello[len(_GREETING) : -_TICKET.size], hello[-_TICKET.size :]
        if not hello.startswith(_GREETING) or len(theirs) != _NONCE_BYTES:
            raise Refused("that is no greeting")
        self._holder, expiry = _TICKET.unpack(ticket)
        self._holder ^= branch << 32
        if expiry < time.time():
            raise Refused("the ticket has expired")
        secret, ours = _sign(key, ticket), secrets.token_bytes(_NONCE_BYTES)
        self.challenge = ours + _sign(secret, b"listener" + theirs + ours)
        self._expected = _sign(secret, b"caller" + theirs + ours)

    def holder(self, proof: bytes) -> int:
        """Whose ticket it is, once the caller has shown that it knows the secret."""
        if not hmac.compare_digest(proof, self._expected):
            raise Refused("the proof is wrong")
        return int(self._holder)


def new_key() -> bytes:
    return secrets.token_bytes(32)


def _sign(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")
