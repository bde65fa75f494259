"""Tokens and TLS files, as servers and clients read them. No message here quotes a secret."""

import json
import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path

from moe_cluster.errors import ConfigError

File = str | os.PathLike[str]

TOKEN_VARIABLE = "MOE_CLUSTER_TOKEN"
ADMIN_TOKEN_VARIABLE = "MOE_CLUSTER_ADMIN_TOKEN"
_SHORTEST_TOKEN = 16


@dataclass(frozen=True)
class Tls:
    """PEM files. `ca` verifies the other side; for a client, None means the public authorities."""

    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    server_name: str | None = None  # that a client expects in the certificate, if not the address's own

    def read(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """`ca`, `cert` and `key`. They are checked here, since gRPC would only fail to connect."""
        if (self.cert is None) != (self.key is None):
            raise ConfigError("a TLS certificate and its key go together: give both")
        ca, cert, key = (
            None if file is None else read_text(file, "replace") for file in (self.ca, self.cert, self.key)
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if ca is not None:
                context.load_verify_locations(cadata=ca.encode("ascii", "ignore").decode())
        except (ssl.SSLError, ValueError):
            raise ConfigError(f"{self.ca}: expected certificates in PEM form") from None
        try:
            if self.cert and self.key:
                context.load_cert_chain(Path(self.cert).expanduser(), Path(self.key).expanduser(), password="")
        except ssl.SSLError:
            raise ConfigError(
                f"{self.cert} and {self.key}: expected a certificate and its own key, in PEM form, without a password"
            ) from None
        return tuple(None if text is None else text.encode() for text in (ca, cert, key))  # type: ignore[return-value]


def tokens_from(file: File | None, variable: str) -> tuple[str, ...]:
    """A variable that is set but empty is an error: it is most likely a secret that failed to arrive."""
    if file is not None:
        return read_tokens(file)
    return parse_tokens(os.environ[variable], variable) if variable in os.environ else ()


def read_tokens(file: File) -> tuple[str, ...]:
    return parse_tokens(read_text(file), str(file))


def parse_tokens(text: str, source: str) -> tuple[str, ...]:
    """One to a line. A server takes any of them, so that tokens can be rotated; a client sends the first."""
    tokens = tuple(line.strip() for line in text.splitlines() if line.strip())
    if not tokens:
        raise ConfigError(f"{source}: holds no token; make one with `openssl rand -hex 32`")
    if not all(re.fullmatch(f"[!-~]{{{_SHORTEST_TOKEN},}}", token) for token in tokens):
        raise ConfigError(
            f"{source}: a token is {_SHORTEST_TOKEN} or more ASCII characters without spaces, alone on its line"
        )
    return tokens


def read_text(file: File, errors: str = "strict") -> str:
    """A small text file that a person has saved, in UTF-8 or UTF-16."""
    try:
        data = Path(file).expanduser().read_bytes()
        return data.decode(json.detect_encoding(data), errors)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file}: expected text in UTF-8 or UTF-16; save it as UTF-8") from None
