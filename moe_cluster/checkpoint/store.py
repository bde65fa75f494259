"""Where a model's files are: a folder, an fsspec URL, or the Hugging Face hub. Every store can be sent to a host."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import fsspec
import huggingface_hub as hub
from fsspec.implementations.local import LocalFileSystem
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from moe_cluster.checkpoint.stamps import Stamp, stamp_file, stamp_object
from moe_cluster.errors import CheckpointError, ConfigError, one_line


class Store(Protocol):
    def where(self, name: str) -> str:
        """The file as an error should name it."""

    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    def read(self, name: str, start: int, stop: int) -> bytes: ...

    def stamp(self, name: str) -> Stamp: ...

    def checksum(self, name: str) -> str | None:
        """The file's SHA-256, if the store keeps one."""

    def local_path(self, name: str) -> Path | None:
        """The file on this machine's disk, if it is there."""

    def download(self, names: Iterable[str]) -> None:
        """Keeps the files on this machine for next time, if the store has a cache."""


def open_store(model: str, revision: str | None, token: str | None, config: str = "config.json") -> Store:
    folder = Path(model).expanduser()
    if "://" not in model and not os.path.exists(folder) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        with _hub_errors(model):
            fetched = hub.hf_hub_download(model, config, revision=revision, token=token)
        return HubStore(model, Path(fetched).parent.name, token or hub.get_token())
    if revision is not None:
        raise ConfigError(f"a revision applies to a Hugging Face name, and {model} is not one")
    if "://" in model:
        return UrlStore(model.rstrip("/"))
    if os.path.isfile(folder) and (folder.name == config or folder.suffix == ".safetensors"):
        folder = folder.parent
    if not os.path.isdir(folder):
        raise CheckpointError(f"{model}: no such folder; give a model's folder, a Hugging Face name or a URL")
    return FolderStore(folder.absolute())


@dataclass(frozen=True)
class FolderStore:
    folder: Path

    def where(self, name: str) -> str:
        return str(self.folder / name)

    def size(self, name: str) -> int | None:
        path = self.folder / name
        try:
            return path.stat().st_size
        except FileNotFoundError:
            return None
        except OSError as error:
            raise unreadable(path, error) from error

    def read(self, name: str, start: int, stop: int) -> bytes:
        return _read_file(f"{self.folder}/{name}", start, stop)

    def stamp(self, name: str) -> Stamp:
        try:
            return stamp_file(f"{self.folder}/{name}")
        except OSError as error:
            raise unreadable(self.folder / name, error) from error

    def checksum(self, name: str) -> None:
        return None

    def local_path(self, name: str) -> Path:
        return self.folder / name

    def download(self, names: Iterable[str]) -> None:
        pass


@dataclass(frozen=True)
class UrlStore:
    url: str

    def where(self, name: str) -> str:
        return f"{self.url}/{name}"

    def size(self, name: str) -> int | None:
        with self._file(name) as (filesystem, path):
            try:
                return int(filesystem.size(path))
            except FileNotFoundError:
                return None

    def read(self, name: str, start: int, stop: int) -> bytes:
        with self._file(name) as (filesystem, path):
            return _exactly(filesystem.cat_file(path, start=start, end=stop), stop - start, self.where(name))

    def stamp(self, name: str) -> Stamp:
        with self._file(name) as (filesystem, path):
            if isinstance(filesystem, LocalFileSystem):
                return stamp_file(path)
            filesystem.invalidate_cache(path)
            return stamp_object(self.where(name), filesystem.info(path))

    def checksum(self, name: str) -> None:
        return None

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


@dataclass(frozen=True)
class HubStore:
    """Reads this machine's Hugging Face cache where it has the file, and otherwise just the ranges asked for."""

    name: str
    commit: str  # pinned, so that every host and every restart reads the same weights
    token: str | None = field(repr=False)

    def where(self, name: str) -> str:
        return f"{self.name}/{name}"

    def size(self, name: str) -> int | None:
        with _hub_errors(self.where(name)):
            try:
                if name.endswith(".json"):  # small, and needed for the next start to work offline
                    hub.hf_hub_download(self.name, name, revision=self.commit, token=self.token)
                if path := self.local_path(name):
                    return path.stat().st_size
                return hub.get_hf_file_metadata(self._url(name), token=self.token).size
            except (hub_errors.EntryNotFoundError, hub_errors.OfflineModeIsEnabled):
                return None

    def read(self, name: str, start: int, stop: int) -> bytes:
        if path := self.local_path(name):
            return _read_file(str(path), start, stop)
        headers = {**build_hf_headers(token=self.token), "Range": f"bytes={start}-{stop - 1}"}
        with _hub_errors(self.where(name)):
            response = http_backoff("GET", self._url(name), headers=headers, follow_redirects=True, timeout=120)
            hf_raise_for_status(response)
        return _exactly(response.content, stop - start, self.where(name))

    def stamp(self, name: str) -> Stamp:
        return Stamp(f"{self.name}@{self.commit}/{name}")

    def checksum(self, name: str) -> str | None:
        if path := self.local_path(name):  # The cache links to a file that is named by its checksum.
            return path.resolve().name if path.is_symlink() else None
        with _hub_errors(self.where(name)):
            return hub.get_hf_file_metadata(self._url(name), token=self.token).etag

    def local_path(self, name: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.name, name, revision=self.commit)
        return Path(found) if isinstance(found, str) else None

    def download(self, names: Iterable[str]) -> None:
        for name in names:
            with _hub_errors(self.where(name)):
                hub.hf_hub_download(self.name, name, revision=self.commit, token=self.token)

    def _url(self, name: str) -> str:
        return hub.hf_hub_url(self.name, name, revision=self.commit)


@contextmanager
def _hub_errors(where: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except hub_errors.GatedRepoError as error:
        remedy = "accept its terms on Hugging Face, then set HF_TOKEN or run `hf auth login`"
        raise CheckpointError(f"{where}: the model is gated; {remedy}") from error
    except hub_errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{where}: no such revision on Hugging Face; check --revision") from error
    except hub_errors.RepositoryNotFoundError as error:
        remedy = "check the name, or set HF_TOKEN if it is private"
        raise CheckpointError(f"{where}: no such folder, and no such model on Hugging Face; {remedy}") from error
    except Exception as error:  # the HTTP library's, which differs between releases of the hub's client
        remedy = "check the name, the network and HF_HUB_OFFLINE, or give a folder"
        raise CheckpointError(f"{where}: cannot be fetched from Hugging Face ({one_line(error)}); {remedy}") from error


def _read_file(path: str, start: int, stop: int) -> bytes:
    try:
        file = os.open(path, os.O_RDONLY)  # A digest makes thousands of short reads, and `open` takes longer than one.
        try:
            return _exactly(os.pread(file, stop - start, start), stop - start, path)
        finally:
            os.close(file)
    except OSError as error:
        raise unreadable(Path(path), error) from error


def unreadable(path: Path, error: Exception) -> CheckpointError:
    cause = getattr(error, "strerror", None) or error
    return CheckpointError(f"{path}: {cause}; every host must be able to read the whole file at this path")


def _exactly(data: bytes, size: int, where: str) -> bytes:
    if len(data) != size:
        remedy = "the file has changed, or its server ignores HTTP ranges"
        raise CheckpointError(f"{where}: asked for {size} bytes and got {len(data)}; {remedy}")
    return data
