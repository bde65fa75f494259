"""A model on the Hugging Face hub.

The hub limits requests to its resolver, and not to the signed addresses that those lead to. So a file is resolved once,
and hosts are sent its address with the model.

Its limit is as few as 3,000 requests in five minutes. An expired address is renewed, and a 429 is waited out.
"""

import logging
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from moe_cluster.checkpoint.files import exactly, files_under, read_file
from moe_cluster.checkpoint.stamps import Stamp
from moe_cluster.errors import CheckpointError, one_line

log = logging.getLogger(__name__)

_EXPIRED = (401, 403, 410)
_SIGNATURE = re.compile(r"\?\S+")  # With it, anyone could read the file.
_resolving = threading.Lock()


def _without_signatures(record: logging.LogRecord) -> bool:
    record.msg, record.args = _SIGNATURE.sub("", record.getMessage()), ()
    return True


logging.getLogger(http_backoff.__module__).addFilter(_without_signatures)  # It logs the address of every retry.


def is_hub_name(model: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model)) and not os.path.exists(model)


@dataclass(frozen=True)
class HubStore:
    """Reads this machine's Hugging Face cache where it has the file, and otherwise just the ranges asked for."""

    name: str
    commit: str  # pinned, so that every host and every restart reads the same weights
    token: str | bool | None = field(repr=False)  # None: each machine's own, if it has one; False: none
    cache_dir: str | None = None  # None: each machine's usual one
    _resolved: dict[str, hub.HfFileMetadata | None] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def open(cls, name: str, file: str, token: Any = None, cache_dir: Any = None, **options: Any) -> Self:
        """At the commit that `file` comes from. The options are `hf_hub_download`'s."""
        with _hub_errors(name):
            fetched = hub.hf_hub_download(name, file, token=token, cache_dir=cache_dir, **options)
        token = hub.get_token() if token in (None, True) else token
        return cls(name, Path(fetched).parent.name, token, cache_dir and os.path.abspath(os.path.expanduser(cache_dir)))

    @property
    def pinned(self) -> tuple[str, str]:
        return self.name, self.commit

    def where(self, name: str) -> str:
        return f"{self.name}/{name}"

    def names(self) -> list[str]:
        try:
            with _hub_errors(self.name):
                return hub.list_repo_files(self.name, revision=self.commit, token=self.token)
        except CheckpointError as error:
            config = self.local_path("config.json")
            if config is None or isinstance(error.__cause__, errors.HfHubHTTPError):
                raise
        log.warning("Hugging Face cannot be reached, so %s has only the files in this machine's cache", self.name)
        return files_under(config.parent)

    def size(self, name: str) -> int | None:
        if self._cached(name) is hub._CACHED_NO_EXIST:
            return None
        with _hub_errors(self.where(name)):
            try:
                # These are small, and needed for the next start to work offline.
                if name.endswith(".json") and name not in self._resolved:
                    self._download(name)
                if path := self.local_path(name):
                    return path.stat().st_size
                return None if self._resolved.get(name, name) is None else self._resolve(name).size
            except (errors.EntryNotFoundError, errors.OfflineModeIsEnabled) as error:
                if isinstance(error, errors.RemoteEntryNotFoundError):
                    self._resolved[name] = None
                return None

    def read(self, name: str, start: int, stop: int) -> bytes:
        if path := self.local_path(name):
            return read_file(str(path), start, stop)
        with _hub_errors(self.where(name)):
            file = self._resolve(name)
            if (response := self._get(file, start, stop)).status_code in _EXPIRED:
                response = self._get(self._resolve(name, stale=file), start, stop)
            hf_raise_for_status(response)
        return exactly(response.content, stop - start, self.where(name))

    def stamp(self, name: str) -> Stamp:
        return Stamp(f"{self.name}@{self.commit}/{name}")

    def local_path(self, name: str) -> Path | None:
        found = self._cached(name)
        return Path(found) if isinstance(found, str) else None

    def download(self, names: Iterable[str]) -> None:
        for name in names:
            with _hub_errors(self.where(name)):
                self._download(name)

    def _cached(self, name: str) -> object:
        return hub.try_to_load_from_cache(self.name, name, self.cache_dir, self.commit)

    def _download(self, name: str) -> None:
        hub.hf_hub_download(self.name, name, revision=self.commit, token=self.token, cache_dir=self.cache_dir)

    def _resolve(self, name: str, stale: hub.HfFileMetadata | None = None) -> hub.HfFileMetadata:
        """Of the threads that find an address expired, only the first asks again. The library waits out a 429."""
        if (known := self._resolved.get(name)) and known is not stale:
            return known
        with _resolving:
            if (known := self._resolved.get(name)) is None or known is stale:
                url = hub.hf_hub_url(self.name, name, revision=self.commit)
                # Without this header, the address of a file in Xet storage would be the resolver's again.
                known = hub.get_hf_file_metadata(url, self.token, headers={"Accept": "*/*"}, retry_on_errors=True)
                self._resolved[name] = known
            return known

    def _get(self, file: hub.HfFileMetadata, start: int, stop: int) -> Any:
        at_the_hub = urlsplit(file.location)[:2] == urlsplit(hub.constants.ENDPOINT)[:2]
        headers = build_hf_headers(token=self.token if at_the_hub else False)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        return http_backoff("GET", file.location, headers=headers, follow_redirects=True, timeout=120)


@contextmanager
def _hub_errors(where: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except errors.GatedRepoError as error:
        remedy = "accept its terms on Hugging Face, then set HF_TOKEN or run `hf auth login`"
        raise CheckpointError(f"{where}: the model is gated; {remedy}") from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{where}: no such revision on Hugging Face; check --revision") from error
    except errors.RepositoryNotFoundError as error:
        remedy = "check the name, or set HF_TOKEN if it is private"
        raise CheckpointError(f"{where}: no such folder, and no such model on Hugging Face; {remedy}") from error
    except Exception as error:  # the HTTP library's, which differs between releases of the hub's client
        cause = _SIGNATURE.sub("", one_line(error))
        remedy = "check the name, the network and HF_HUB_OFFLINE, or give a folder"
        raise CheckpointError(f"{where}: cannot be fetched from Hugging Face ({cause}); {remedy}") from error
