"""A folder behind HTTP, as the Hugging Face hub, Google Cloud Storage or a plain server would give it out.

`python -m benchmarks.stores FOLDER IP PORT` serves it until standard input closes.
"""

import argparse
import base64
import functools
import hashlib
import json
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40


@dataclass
class MockStore:
    """Inside a `with`, the hub is at `url`, and its files at `url` and at signed addresses on a second port."""

    folder: Path
    token: str | None = None  # of a gated model
    delay: float = 0  # seconds before each answer
    limit: tuple[int, int] = (3000, 300)  # resolver requests in so many seconds: an anonymous user's
    address: tuple[str, int] = ("127.0.0.1", 0)
    signature: int = 0  # Raising it expires the signed addresses.
    resolved: Counter[str] = field(default_factory=Counter)  # requests to the resolver, by file
    sent: list[int] = field(default_factory=list)  # the size of each body
    refusals: Counter[int] = field(default_factory=Counter)  # by status
    authorised: int = 0  # requests that came with a token
    _window: list[float] = field(default_factory=list)

    def __enter__(self) -> Self:
        handler = type("Handler", (_Handler,), {"store": self})
        self._servers = [_Server(address, handler) for address in (self.address, (self.address[0], 0))]
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        self.port, self.signed_port = (server.server_port for server in self._servers)
        self.url = f"http://{self.address[0]}:{self.port}"
        return self

    def __exit__(self, *_: object) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()
        self.signature = -1  # Connections that are still open get nothing more.

    def seconds_to_wait(self) -> int:
        """Counts a request to the resolver, unless the limit has been reached."""
        most, seconds = self.limit
        if self._window and time.monotonic() > self._window[0] + seconds:
            self._window.clear()
        if len(self._window) >= most:
            return int(self._window[0] + seconds - time.monotonic()) + 1
        self._window.append(time.monotonic())
        return 0


class _Server(ThreadingHTTPServer):
    request_queue_size, block_on_close = 256, False


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    store: MockStore

    def do_GET(self) -> None:
        store, (_, _, path, query, _) = self.store, urlsplit(self.path)
        file = store.folder / unquote(path).rpartition("/")[2]
        time.sleep(store.delay)
        store.authorised += "Authorization" in self.headers
        if store.signature < 0:
            self.close_connection = True
        elif path.startswith("/signed/"):  # As S3 does, it refuses a request that has a second kind of credentials.
            good = query == f"signature={store.signature}" and "Authorization" not in self.headers
            self._file(file) if good else self._answer(403)
        elif "/storage/v1/" in path:
            self._bucket(path, file, parse_qs(query))
        elif store.token and self.headers["Authorization"] != f"Bearer {store.token}":
            self._answer(403, {"X-Error-Code": "GatedRepo"})
        elif path.startswith("/api/"):
            files = [{"type": "file", "path": one.name, "size": 0, "oid": COMMIT} for one in store.folder.iterdir()]
            about = {"id": "model", "sha": COMMIT, "siblings": [{"rfilename": one["path"]} for one in files]}
            self._json(files if "/tree/" in path else about)
        elif "/resolve/" in path:
            self._resolve(path.split("/")[-2], file)
        else:
            self._file(file)

    do_HEAD = do_GET

    def log_message(self, *_: Any, **__: Any) -> None:
        pass

    def _resolve(self, revision: str, file: Path) -> None:
        store = self.store
        if seconds := store.seconds_to_wait():
            return self._answer(429, {"RateLimit": f'"resolvers";r=0;t={seconds}'})
        store.resolved[file.name] += 1
        if revision not in ("main", "v2", COMMIT):
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if file.suffix != ".safetensors" or not file.is_file():
            return self._file(file)
        # The real store has another name than the hub, and older clients tell them apart by nothing else.
        host = self.headers["Host"].partition(":")[0].replace("127.0.0.1", "localhost")
        place = f"http://{host}:{store.signed_port}/signed/{file.name}"
        linked = {"X-Linked-Size": file.stat().st_size, "X-Linked-Etag": _version(file)}
        return self._answer(302, {"Location": f"{place}?signature={store.signature}", **linked})

    def _bucket(self, path: str, file: Path, query: dict[str, list[str]]) -> None:
        def about(name: str, file: Path) -> dict[str, str]:
            md5 = base64.b64encode(_version(file)[:16].encode()).decode()
            return {"kind": "storage#object", "name": name, "size": str(file.stat().st_size), "md5Hash": md5}

        if path.startswith("/download/"):
            return self._file(file)
        if path.endswith("/o"):
            prefix = query.get("prefix", [""])[0]
            files = [] if "." in prefix else self.store.folder.iterdir()
            return self._json({"items": [about(prefix + one.name, one) for one in files]})
        return self._json(about(unquote(path.partition("/o/")[2]), file)) if file.is_file() else self._answer(404)

    def _file(self, file: Path) -> None:
        if not file.is_file():
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        size, wanted = file.stat().st_size, self.headers["Range"]
        first, last = map(int, wanted.removeprefix("bytes=").split("-")) if wanted else (0, size - 1)
        count = min(last + 1, size) - first
        self._answer(206 if wanted else 200, {"ETag": _version(file)}, count)
        if self.command == "GET":
            self.store.sent.append(count)
            with file.open("rb") as opened:
                self.connection.sendfile(opened, first, count or None)
        return None

    def _json(self, value: object) -> None:
        self._answer(200, {"Content-Type": "application/json"}, len(body := json.dumps(value).encode()))
        self.wfile.write(body)

    def _answer(self, status: int, headers: dict[str, Any] | None = None, size: int = 0) -> None:
        self.store.refusals.update([status] if status >= 400 else [])
        self.send_response(status)
        for name, value in {"X-Repo-Commit": COMMIT, "Content-Length": size, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()


def _version(file: Path) -> str:
    return _hash(file, file.stat().st_mtime_ns)


@functools.cache
def _hash(file: Path, written: int) -> str:
    with file.open("rb") as opened:
        return hashlib.sha256(opened.read(8 << 20)).hexdigest()  # which is all of a test's file


def bucket_environment(url: str) -> dict[str, str]:
    """With which gcsfs reads from there, and asks nobody for credentials or for the bucket's kind."""
    return {
        "STORAGE_EMULATOR_HOST": url,
        "FSSPEC_GCS_TOKEN": "anon",
        "FSSPEC_GS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.stores", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("ip")
    parser.add_argument("port", type=int)
    parser.add_argument("--token")
    parser.add_argument("--delay", type=float, default=0, metavar="SECONDS")
    options = parser.parse_args()
    with MockStore(options.folder, options.token, options.delay, address=(options.ip, options.port)) as store:
        print(store.url, flush=True)
        for _ in sys.stdin:  # Each line asks for the counts since the last.
            print(
                json.dumps({"resolved": store.resolved, "bytes": sum(store.sent), "bodies": len(store.sent)}),
                flush=True,
            )
            store.resolved, store.sent = Counter(), []


if __name__ == "__main__":
    main()
