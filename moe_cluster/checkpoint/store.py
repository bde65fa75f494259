"""Where a model's files are: a folder, an fsspec URL, or the Hugging Face hub. Every store can be sent to a host."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import fsspec
from fsspec.implementations.local import LocalFileSystem

from moe_cluster.checkpoint.files import DEPTH, exactly, files_under, read_file, unreadable
from moe_cluster.checkpoint.hub import HubStore, is_hub_name
from moe_cluster.checkpoint.stamps import Stamp, stamp_file, stamp_object
from moe_cluster.errors import CheckpointError, ConfigError, one_line


class Store(Protocol):
    @property
    def pinned(self) -> tuple[str, str]:
        """A name and a revision, which may be empty, that open these very files again."""

    def where(self, name: str) -> str:
        """The file as an error should name it."""

    def names(self) -> list[str]:
        """Of its files, those in folders too."""

    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    def read(self, name: str, start: int, stop: int) -> bytes: ...

    def stamp(self, name: str) -> Stamp: ...

    def local_path(self, name: str) -> Path | None:
        """The file on this machine's disk, if it is there."""

    def download(self, names: Iterable[str]) -> None:
        """Keeps the files on this machine for next time, if the store has a cache."""


def open_store(
    model: str,
    revision: str | None,
    token: str | bool | None,
    config: str = "config.json",
    cache_dir: str | None = None,
) -> Store:
    folder = Path(model).expanduser()
    if is_hub_name(model):
        return HubStore.open(model, config, token, cache_dir, revision=revision)
    if revision is not None:
        raise ConfigError(f"a revision applies to a Hugging Face name, and {model} is not one")
    if "://" in model:
        return UrlStore(model.rstrip("/"))
    if os.path.isfile(folder) and (folder.name == config or folder.suffix == ".safetensors"):
        folder = folder.parent
    if not os.path.isdir(folder):
        raise CheckpointError(f"{model}: no such folder; give a model's folder, a Hugging Face name or a URL")
    return FolderStore(folder.resolve())  # A link such as LATEST may be moved while its folder is served.


@dataclass(frozen=True)
class FolderStore:
    folder: Path

    @property
    def pinned(self) -> tuple[str, str]:
        return str(self.folder), ""

    def where(self, name: str) -> str:
        return str(self.folder / name)

    def names(self) -> list[str]:
        return files_under(self.folder)

    def size(self, name: str) -> int | None:
        path = self.folder / name
        try:
            return path.stat().st_size
        except FileNotFoundError:
            return None
        except OSError as error:
            raise unreadable(path, error) from error

    def read(self, name: str, start: int, stop: int) -> bytes:
        return read_file(f"{self.folder}/{name}", start, stop)

    def stamp(self, name: str) -> Stamp:
        try:
            return stamp_file(f"{self.folder}/{name}")
        except OSError as error:
            raise unreadable(self.folder / name, error) from error

    def local_path(self, name: str) -> Path:
        return self.folder / name

    def download(self, names: Iterable[str]) -> None:
        pass


@dataclass(frozen=True)
class UrlStore:
    url: str

    @property
    def pinned(self) -> tuple[str, str]:
        return self.url, ""

    def where(self, name: str) -> str:
        return f"{self.url}/{name}"

    def names(self) -> list[str]:
        with self._file("") as (filesystem, path):
            found = filesystem.find(path, maxdepth=DEPTH)
        return [name.removeprefix(path).lstrip("/") for name in found if not name.endswith("/")]

    def size(self, name: str) -> int | None:
        with self._file(name) as (filesystem, path):
            try:
                return int(filesystem.size(path))
            except FileNotFoundError:
                return None

    def read(self, name: str, start: int, stop: int) -> bytes:
        with self._file(name) as (filesystem, path):
            return exactly(filesystem.cat_file(path, start=start, end=stop), stop - start, self.where(name))

    def stamp(self, name: str) -> Stamp:
        with self._file(name) as (filesystem, path):
            if isinstance(filesystem, LocalFileSystem):
                return stamp_file(path)
            filesystem.invalidate_cache(path)
            return stamp_object(self.where(name), filesystem.info(path))

    def local_path(self, name: str) -> None:
        return None

    def download(self, names: Iterable[str]) -> None:
        pass

    @contextmanager
    def _file(self, name: str) -> Iterator[tuple[Any, str]]:
        try:
            yield fsspec.url_to_fs(self.where(name))
        except CheckpointError:
            raise
        except Exception as error:  # each filesystem has exceptions of its own
            remedy = "check the URL and credentials, and that its fsspec package (gcsfs for gs://) is installed"
            raise CheckpointError(f"{self.where(name)}: {one_line(error)}; {remedy}") from error
