"""Parsers for the values of settings. Each takes text as a flag spells it, and raises `ConfigError` if it is wrong."""

import ipaddress
import math
import os
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral

import numpy as np

from moe_cluster.errors import ConfigError

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def spell(value: object) -> str:
    """A Python value as a flag would spell it: `[0, 3]` is `0,3`, and `{"model": 2}` is `model=2`."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list | tuple | range | set | frozenset | np.ndarray):
        return ",".join(map(spell, value))
    return str(int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value)


def truth(text: str) -> bool:
    if (found := _TRUTHS.get(text.lower())) is None:
        raise ConfigError(f"expected true or false, got {text!r}")
    return found


def one_of(choices: Sequence[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ConfigError(f"expected one of {', '.join(choices)}, got {text!r}")
        return text

    return parse


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\d{1,30}", text.strip()) or not least <= int(text) <= most:
            bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ConfigError(f"expected a whole number {bounds}, got {text!r}")
        return int(text)

    return parse


def number_above(bound: float, noun: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not re.fullmatch(r"\d*\.?\d+(e[-+]?\d+)?", text.strip()) or not bound < float(text) < math.inf:
            raise ConfigError(f"expected {noun} above {bound:g}, got {text!r}")
        return float(text)

    return parse


seconds = number_above(0, "a number of seconds")
port = whole_number(0, 65535)


def ip_address(text: str) -> str:
    try:
        return text if text == "localhost" else str(ipaddress.ip_address(text))
    except ValueError:
        raise ConfigError(f"expected an IP address, got {text!r}") from None


def is_loopback(listen: str) -> bool:
    return listen == "localhost" or ipaddress.ip_address(listen).is_loopback


def require_free_port(host: str, port: int, flag: str) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        raise ConfigError(f"cannot listen on {host}:{port}: {cause}; choose another {flag} or --listen") from None
