"""Timings kept from one start to the next: a JSON file for each hardware, mesh, layer shape and version."""

import hashlib
import json
import logging
import secrets
from dataclasses import dataclass

import fsspec

from moe_cluster.planning.cost import Path

log = logging.getLogger(__name__)

VERSION = 1

Timings = dict[int, dict[Path, float]]  # seconds, by bucket and path


@dataclass(frozen=True)
class TuningCache:
    folder: str
    key: str

    def read(self) -> Timings:
        """A file that cannot be used only costs the time to measure again."""
        try:
            filesystem, path = fsspec.url_to_fs(self._url)
            stored = json.loads(filesystem.cat_file(path))
            if stored["version"] != VERSION:
                raise ValueError(f"it has version {stored['version']}, and this release reads {VERSION}")
            timings: Timings = {}
            for row in stored["timings"]:
                timings.setdefault(int(row["bucket"]), {})[Path(row["backend"], row["exchange"])] = float(
                    row["seconds"]
                )
            return timings
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning("%s cannot be read (%r); timing again", self._url, error)
            return {}

    def write(self, timings: Timings) -> None:
        rows = [
            {"bucket": bucket, **path._asdict(), "seconds": seconds}
            for bucket, paths in timings.items()
            for path, seconds in paths.items()
        ]
        try:
            filesystem, path = fsspec.url_to_fs(self._url)
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
            draft = f"{path}.{secrets.token_hex(4)}"
            filesystem.pipe_file(draft, json.dumps({"version": VERSION, "timings": rows}, indent=1).encode())
            filesystem.mv(draft, path)
        except OSError as error:
            log.warning("%s cannot be written (%s); the next start will time again", self._url, error)

    @property
    def _url(self) -> str:
        return f"{self.folder}/tuning/{hashlib.sha256(self.key.encode()).hexdigest()[:24]}.json"
