"""A folder that appears whole or not at all, however the process that writes it ends."""

import glob
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from moe_cluster.errors import ConfigError


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a draft, which becomes `folder` only if all goes well. An empty folder may be there already."""
    prefix = f".{folder.resolve().name:.100}.draft-"
    try:
        if folder.exists() and any(not file.name.startswith(prefix) for file in folder.iterdir()):
            raise ConfigError(f"{folder} is not empty; name a new folder")
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Inside a folder that exists, since that may be a mount point.
        with _draft(folder if folder.exists() else folder.parent, prefix) as files:
            yield files
            if folder.exists():
                for file in sorted(files.iterdir(), key=lambda file: file.name == "config.json"):
                    file.rename(folder / file.name)
            else:
                files.rename(folder)
    except OSError as error:
        raise ConfigError(f"cannot write {folder}: {os.strerror(error.errno) if error.errno else error}") from error


@contextmanager
def _draft(parent: Path, prefix: str) -> Iterator[Path]:
    """If this process is killed, a second one removes it. If both are, as with their container, the next try does."""
    for old in parent.glob(f"{glob.escape(prefix)}*/files"):
        with suppress(OSError), FileLock(old.with_name("lock"), timeout=0):  # The time-out is an OSError.
            shutil.rmtree(old.parent)
    draft = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    # It waits for its input to end. In a session of its own, it gets none of the signals that are sent to ours.
    command = ["sh", "-c", 'read _; rm -rf -- "$0"', str(draft)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True), FileLock(draft / "lock"):
        (draft / "files").mkdir()
        yield draft / "files"
