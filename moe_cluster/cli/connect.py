"""How a command proves itself to a service."""

import argparse
from typing import TypedDict

from moe_cluster.transport.credentials import ADMIN_TOKEN_VARIABLE, TOKEN_VARIABLE, Tls, tokens_from


class ClientOptions(TypedDict):
    token: str | None
    tls: Tls | None
    retries: bool


def add_client_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("access").add_argument
    add("--token-file", metavar="FILE", help=f"default: ${ADMIN_TOKEN_VARIABLE}, else ${TOKEN_VARIABLE}")
    add("--tls", action="store_true", help="trusting the public authorities; the flags below imply it")
    add("--tls-ca", metavar="FILE", help="the authority that signed the service's certificate")
    add("--tls-cert", metavar="FILE", help="this client's certificate, for mutual TLS")
    add("--tls-key", metavar="FILE", help="and its key")
    add("--tls-server-name", metavar="NAME", help="in the service's certificate, if not the address's own")


def client_options(options: argparse.Namespace) -> ClientOptions:
    """Keywords for either client. Someone is waiting at a terminal, so an absent service is reported at once."""
    tokens = tokens_from(options.token_file, ADMIN_TOKEN_VARIABLE) or tokens_from(None, TOKEN_VARIABLE)
    tls = Tls(options.tls_ca, options.tls_cert, options.tls_key, options.tls_server_name)
    return {"token": next(iter(tokens), None), "tls": tls if options.tls or tls != Tls() else None, "retries": False}
