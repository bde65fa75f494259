"""What one start keeps for the next: JSON files for each hardware, mesh, layer shape, kernel and version."""

import hashlib
import json
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import fsspec

from moe_cluster.planning.cost import Path

log = logging.getLogger(__name__)

T = TypeVar("T")

VERSION = 1
_REMEMBERED_SECONDS = 7 * 24 * 3600  # The cause may have been the machine's, and not the path's.

Timings = dict[int, dict[Path, float]]  # seconds, by bucket and path


@dataclass(frozen=True)
class _CacheFile:
    """A list of rows. A file that cannot be used only costs the time to find them out again."""

    folder: str
    key: str
    subfolder: ClassVar[str]
    field: ClassVar[str]
    work: ClassVar[str]  # that it saves

    @property
    def url(self) -> str:
        return f"{self.folder}/{self.subfolder}/{hashlib.sha256(self.key.encode()).hexdigest()[:24]}.json"

    def _read_rows(self, parse: Callable[[Mapping[str, Any]], T]) -> list[T]:
        try:
            filesystem, path = fsspec.url_to_fs(self.url)
            stored = json.loads(filesystem.cat_file(path))
            if stored["version"] != VERSION:
                raise ValueError(f"it has version {stored['version']}, and this release reads {VERSION}")
            return [parse(row) for row in stored[self.field]]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning("%s cannot be read (%r); %s again", self.url, error, self.work)
            return []

    def _write_rows(self, rows: list[dict[str, Any]]) -> None:
        try:
            filesystem, path = fsspec.url_to_fs(self.url)
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
            draft = f"{path}.{secrets.token_hex(4)}"
            filesystem.pipe_file(draft, json.dumps({"version": VERSION, self.field: rows}, indent=1).encode())
            filesystem.mv(draft, path)
        except OSError as error:
            log.warning("%s cannot be written (%s); the next start will be %s again", self.url, error, self.work)


class TuningCache(_CacheFile):
    subfolder, field, work = "tuning", "timings", "timing"

    def read(self) -> Timings:
        timings: Timings = {}
        for bucket, path, seconds in self._read_rows(
            lambda row: (int(row["bucket"]), _path(row), float(row["seconds"]))
        ):
            timings.setdefault(bucket, {})[path] = seconds
        return timings

    def write(self, timings: Timings) -> None:
        rows = [
            {"bucket": bucket, **path._asdict(), "seconds": seconds}
            for bucket, paths in timings.items()
            for path, seconds in paths.items()
        ]
        self._write_rows(rows)


class ExclusionCache(_CacheFile):
    """The paths that failed the start-up check. Finding one that hangs costs a time-out, and a load of the weights."""

    subfolder, field, work = "excluded", "paths", "checking"

    def read(self) -> dict[Path, str]:
        """With the reason for each."""
        return {path: f"{why}, at {time.strftime('%F %T', time.localtime(at))}" for path, why, at in self._recent()}

    def add(self, path: Path, why: str) -> None:
        entries = [*(entry for entry in self._recent() if entry[0] != path), (path, why, time.time())]
        self._write_rows([{**path._asdict(), "reason": why, "at": at} for path, why, at in entries])

    def remove(self) -> None:
        with suppress(OSError):
            filesystem, path = fsspec.url_to_fs(self.url)
            filesystem.rm_file(path)

    def _recent(self) -> list[tuple[Path, str, float]]:
        entries = self._read_rows(lambda row: (_path(row), str(row["reason"]), float(row["at"])))
        return [(path, why, at) for path, why, at in entries if abs(time.time() - at) < _REMEMBERED_SECONDS]


def _path(row: Mapping[str, Any]) -> Path:
    return Path(row["backend"], row["exchange"])
