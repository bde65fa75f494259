"""What a store says of a file without reading it, which changes whenever the file does."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Stamp:
    version: str
    certain: bool = True  # Equal stamps prove equal bytes. A server that gives no ETag cannot promise that.
    portable: bool = True  # Every machine sees the same stamp, so another stamp means other bytes.
    written: tuple[str, int] | None = None  # Of a local file: the machine, and the time of the last write.


def stamp_file(path: str | os.PathLike[str]) -> Stamp:
    """A program can set a file's time of writing back, but not its time of change."""
    found, machine = os.stat(path), socket.gethostname()
    version = f"{machine} {found.st_dev} {found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
    return Stamp(version, portable=False, written=(machine, found.st_mtime_ns))


def stamp_object(url: str, info: Mapping[str, Any]) -> Stamp:
    """`info` is fsspec's, whose keys depend on the filesystem."""
    if info.get("md5Hash"):  # Google Cloud Storage
        return Stamp(f"md5 {info['md5Hash']}")
    if tag := info.get("ETag") or info.get("etag"):
        return Stamp(f"{url} {info['size']} {tag}")
    times = [info.get(key) for key in ("mtime", "created", "Last-Modified", "LastModified", "last_modified")]
    return Stamp(f"{url} {info['size']} {times}", certain=False, portable=False)
