"""Shares out a process's open files, so that clients can never take those that the service itself needs."""

import resource
from contextlib import suppress

_WANTED = 65536
_LEAST_RESERVE = 384  # for Ray, checkpoints and the links to hosts


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS has a lower ceiling than it states.
        wanted = _WANTED if hard == resource.RLIM_INFINITY else min(_WANTED, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def most_connections() -> int:
    """On each of the gRPC and direct ports."""
    return max(16, (_files() - max(_LEAST_RESERVE, _files() // 4) - most_health_connections()) // 2)


def most_health_connections() -> int:
    return _files() // 16


def _files() -> int:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _WANTED if files == resource.RLIM_INFINITY else min(files, _WANTED)
