"""Loads granite from a store that takes 30 ms to answer, over a shaped link. `python -m benchmarks.loading`, as root.

The store is a mock, in a network namespace. A plain download of the same file, in the same run, gives the link's rate.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from huggingface_hub import snapshot_download

from benchmarks.network import Network, unavailable
from benchmarks.stores import bucket_environment
from benchmarks.timing import GRANITE, print_table

_GAUGED_BYTES, _LAYER_BYTES = 256 << 20, 96 << 20


def gauge(url: str) -> dict[str, float]:
    started = time.perf_counter()
    with urlopen(Request(url, headers={"Range": f"bytes=0-{_GAUGED_BYTES - 1}"})) as response:
        while response.read(1 << 20):
            pass
    return {"rate": _GAUGED_BYTES / (time.perf_counter() - started)}


def be_host(name: str) -> dict[str, float]:
    """With four devices, and as in a service: the front-end opens the model, and sends it to the host."""
    import pickle

    from moe_cluster.checkpoint import open_model
    from moe_cluster.runtime.host import Runtime
    from moe_cluster.runtime.options import RuntimeOptions
    from moe_cluster.runtime.warmup.host import Warmup

    def memory(field: str) -> int:
        return 1024 * int(re.findall(field + r":\s*(\d+)", Path("/proc/self/status").read_text())[0])

    started = time.perf_counter()
    (opened := open_model(name)).describe(())
    opening = time.perf_counter() - started
    runtime = Runtime(model := pickle.loads(pickle.dumps(opened)), RuntimeOptions())
    before, started = memory("VmRSS"), time.perf_counter()
    Warmup(runtime, {}).load(True)
    rate, over = model.bytes_read / (time.perf_counter() - started), memory("VmHWM") - before - model.bytes_read
    return {"opening": opening, "rate": rate, "over": over / _LAYER_BYTES}


def be_engine(name: str) -> dict[str, float]:
    import moe_cluster
    from moe_cluster.integrations.transformers import from_pretrained

    from_pretrained(name, moe_cluster.load(os.environ["FOLDER"]))
    return {}


ROLES = {role.__name__: role for role in (gauge, be_host, be_engine)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.loading", description=__doc__)
    parser.add_argument("--rate", default="1gbit", help="of the link, as tc spells it (%(default)s)")
    parser.add_argument("--be", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.be:
        return print(json.dumps(ROLES[options.be[0]](options.be[1])))
    if reason := unavailable():
        sys.exit(reason)
    folder = Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"]))
    files = sorted(folder.glob("*.safetensors"))
    with Network() as network, tempfile.TemporaryDirectory() as home:
        far, near = network.add_node("store"), network.add_node("host")
        far.run(
            "tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", options.rate, "burst", "1mb", "latency", "50ms"
        )
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        store: Any = far.start(sys.executable, "-m", "benchmarks.stores", folder, far.ip, 80, "--delay=0.03", **pipes)
        url = store.stdout.readline().strip()
        own = {"HF_ENDPOINT": url, "HF_HOME": home, "HF_HUB_OFFLINE": "0", "FOLDER": str(folder), "no_proxy": "*"}
        own["HF_HUB_DISABLE_TELEMETRY"] = "1"

        def run(role: str, name: str, devices: int = 4) -> dict[str, Any]:
            env = os.environ | own | bucket_environment(url) | {"JAX_NUM_CPU_DEVICES": str(devices)}
            report = near.run(sys.executable, "-m", __spec__.name, "--be", role, name, env=env, timeout=900)
            print(file=store.stdin, flush=True)
            return dict(json.loads(report.splitlines()[-1]) | json.loads(store.stdout.readline()))

        link, table = run("gauge", f"{url}/{files[0].name}")["rate"], []
        for source, name in (("a bucket", "gs://weights/granite"), ("the hub", "acme/granite")):
            host = run("be_host", name)
            figures = f"{host['opening']:.1f}", f"{host['rate'] / link:.0%}", f"{host['over']:.2f}"
            table.append([source, *figures, str(max(host["resolved"].values(), default=0))])
        engine = run("be_engine", "acme/granite", devices=1)
    print(f"the link carries {link / 1e6:.0f} MB/s")
    print_table(
        ["From", "Opening, s", "Of the link", "Peak over its share, layers", "Resolver requests for a file"], table
    )
    return print(
        f"an engine downloads {engine['bytes'] / sum(file.stat().st_size for file in files):.1%} of the checkpoint"
    )


if __name__ == "__main__":
    main()
