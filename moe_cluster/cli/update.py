"""Replace a running service's weights, wholly or not at all, while it answers requests."""

import argparse
import json
import time
from pathlib import Path

from moe_cluster.cli.connect import add_client_flags, client_options
from moe_cluster.client import Client
from moe_cluster.wire.moe_pb2_dicts import UpdateProgressDict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("address", metavar="ADDRESS", help="HOST:PORT, or several with commas, which are updated together")
    add("model", metavar="MODEL", help="with the same shapes and formats; the service reads it, as `serve` would")
    add("--adapter", metavar="FOLDER", help="a PEFT LoRA to merge into it")
    add("--revision", help="a branch, tag or commit on Hugging Face")
    add("--json", action="store_true", help="a line for each layer, for programs")
    add_client_flags(parser)


def run(options: argparse.Namespace) -> None:
    def show(layer: UpdateProgressDict) -> None:
        line = "[{done}/{total}] layer {layer}: {weights_digest}".format(**layer) + ", unchanged" * layer["skipped"]
        print(json.dumps(layer) if options.json else line, flush=True)

    started, adapter = time.monotonic(), options.adapter and _for_the_service(options.adapter)
    with Client(options.address, timeout=10, **client_options(options)) as client:
        model = _for_the_service(options.model)
        layers = client.update(model, adapter=adapter, revision=options.revision, on_progress=show)
    if not options.json:
        changed = sum(not layer["skipped"] for layer in layers)
        print(f"replaced {changed} of {len(layers)} layers in {time.monotonic() - started:.1f} s")


def _for_the_service(source: str) -> str:
    """The service has a working folder of its own."""
    path = Path(source).expanduser()
    return str(path.absolute()) if path.is_dir() else source
