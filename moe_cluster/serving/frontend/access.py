"""Who may call: bearer tokens, and TLS."""

import hashlib
import hmac
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import grpc

from moe_cluster.errors import ConfigError, PermissionDeniedError, UnauthenticatedError
from moe_cluster.transport.credentials import Tls


@dataclass(frozen=True)
class Access:
    """With neither a token nor a client authority, every call is open to whoever reaches the port."""

    tokens: tuple[str, ...] = field(default=(), repr=False)
    admin_tokens: tuple[str, ...] = field(default=(), repr=False)  # which are good for every call
    tls: Tls | None = None  # with a `ca`, clients must show a certificate that it has signed
    plaintext_rows: bool = False  # The direct transport does without TLS.

    def __post_init__(self) -> None:
        if set(self.tokens) & set(self.admin_tokens):
            raise ConfigError("the admin token must differ from the clients' token")
        if self.tls and not self.tls.cert:
            raise ConfigError("TLS needs the server's certificate and key: give --tls-cert and --tls-key")

    @property
    def knows_its_clients(self) -> bool:
        return bool(self.tokens or (self.tls and self.tls.ca))

    @property
    def encrypts_rows(self) -> bool:
        return self.tls is not None and not self.plaintext_rows

    def credentials(self) -> grpc.ServerCredentials | None:
        if self.tls is None:
            return None
        ca, cert, key = self.tls.read()
        return grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=ca is not None)

    def check(self, context: Any, admin: bool) -> None:
        guarded = admin and (self.admin_tokens or self.knows_its_clients)
        if not (guarded or self.tokens):
            return
        given = _bearer(context.invocation_metadata())
        is_admin, is_client = _is_among(given, self.admin_tokens), _is_among(given, self.tokens)
        if self.tokens and not (is_admin or is_client):
            raise UnauthenticatedError(
                "the token is wrong" if given else "this service needs a token, sent as `authorization: Bearer TOKEN`"
            )
        if guarded and not is_admin:
            remedy = "" if self.admin_tokens else ", and the service was started without one"
            raise PermissionDeniedError(f"this call needs the admin token{remedy}")


def _bearer(metadata: Iterable[tuple[str, Any]]) -> str:
    scheme, _, token = next((value for key, value in metadata if key == "authorization"), "").partition(" ")
    return str(token.strip()) if scheme.lower() == "bearer" else ""


def _is_among(given: str, tokens: tuple[str, ...]) -> bool:
    """Digests are compared, and all of them, so the time tells neither a token's length nor any of its text."""
    digests = [hashlib.sha256(token.encode(errors="replace")).digest() for token in (given, *tokens)]
    return sum(hmac.compare_digest(digests[0], digest) for digest in digests[1:]) > 0
