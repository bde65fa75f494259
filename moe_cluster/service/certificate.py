"""The certificate of a service that listens beyond loopback, and has been given none.

An authority is made once and kept, so clients need its file only once. It signs a new certificate at every start,
for the names and addresses that the machine has then.
"""

import datetime
import fcntl
import ipaddress
import os
import secrets
import socket
from pathlib import Path

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from moe_cluster.errors import ConfigError
from moe_cluster.transport.credentials import Tls

NAME = "moe-cluster"  # in every such certificate
OTHER_NAMES = f"If they reach this machine by a name or address that is not its own, add --tls-server-name {NAME}"

_PEM = serialization.Encoding.PEM
_YEARS = 20


def authority_file() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "moe-cluster", "tls", "ca.pem").expanduser()


def own_certificate(listen: str) -> Tls:
    public = authority_file()
    private, own = public.with_name("ca-with-key.pem"), public.with_name(f"{socket.gethostname()}-with-key.pem")
    try:
        public.parent.mkdir(parents=True, exist_ok=True)
        with public.with_name("lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Services may start together.
            if not private.exists():
                _write(private, _issue(None), 0o600)
            authority = private.read_bytes()
            _write(public, x509.load_pem_x509_certificate(authority).public_bytes(_PEM), 0o644)
            _write(own, _issue(authority, _own_names(listen)), 0o600)
    except (OSError, ValueError) as error:
        remedy = "set XDG_STATE_HOME to a folder that it can write, give --tls-cert and --tls-key, or add --insecure"
        raise ConfigError(f"the service cannot keep its certificate in {public.parent}: {error}; {remedy}") from None
    return Tls(cert=own, key=own)


def _own_names(listen: str) -> list[x509.GeneralName]:
    names = {NAME, "localhost", socket.gethostname(), socket.getfqdn()}
    found = [one for own in psutil.net_if_addrs().values() for one in own]
    ips = {listen, *(one.address.partition("%")[0] for one in found if one.family in (socket.AF_INET, socket.AF_INET6))}
    return [
        *(x509.DNSName(name) for name in sorted(names) if name.isascii()),
        *(x509.IPAddress(ipaddress.ip_address(ip)) for ip in sorted(ips)),
    ]


def _issue(authority: bytes | None, names: list[x509.GeneralName] | None = None) -> bytes:
    """A certificate and its key. Without an `authority` it is a new one, and signs itself."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    # Each authority has a name of its own, so that a client can trust several from one file.
    common_name = NAME if authority else f"{NAME} authority {secrets.token_hex(4)}"
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
    issuer = x509.load_pem_x509_certificate(authority).subject if authority else subject
    signer = serialization.load_pem_private_key(authority, None) if authority else key
    valid = now - datetime.timedelta(days=1), now + datetime.timedelta(days=365 * _YEARS)
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *valid)
    builder = builder.add_extension(x509.BasicConstraints(ca=authority is None, path_length=None), critical=True)
    if names:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    certificate = builder.sign(signer, hashes.SHA256())  # type: ignore[arg-type]
    unencrypted = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return certificate.public_bytes(_PEM) + key.private_bytes(_PEM, *unencrypted)


def _write(path: Path, data: bytes, mode: int) -> None:
    """A reader sees the old file or the new one, whole."""
    draft = path.with_suffix(".new")
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(data)
    draft.replace(path)
