"""An update of granite under steady load. `python -m benchmarks.service.update`

The new weights are granite's with every expert's output doubled, so each answer must be the old one or twice that.
"""

import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import moe_cluster
from benchmarks.service.rig import rows, service
from benchmarks.timing import GRANITE, print_table

LAYERS, TOKENS = 24, 16


def write_doubled(base: Path, folder: Path) -> None:
    shutil.copy(base / "config.json", folder)
    tensors = {name: tensor for file in base.glob("*.safetensors") for name, tensor in load_file(file).items()}
    ours = {name: t * 2 if "output_linear" in name else t for name, t in tensors.items() if "block_sparse_moe" in name}
    save_file(ours, folder / "model.safetensors")


def main() -> None:
    base, x = Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"])), rows(TOKENS, 1024)
    with tempfile.TemporaryDirectory() as folder:
        write_doubled(base, Path(folder))
        loads = []
        for _ in range(2):  # The first also starts JAX.
            started = time.perf_counter()
            moe_cluster.load(folder).close()
            loads.append(time.perf_counter() - started)
        with service(GRANITE, max_batch_tokens=TOKENS) as address, moe_cluster.Client(address, retries=False) as client:
            old, seconds = [client.forward(layer, x) for layer in range(LAYERS)], list[float]()

            def call() -> None:
                layer, started = len(seconds) % LAYERS, time.perf_counter()
                y = client.forward(layer, x)
                seconds.append(time.perf_counter() - started)
                if not any(np.array_equal(y, old[layer] * factor) for factor in (1, 2)):
                    raise SystemExit(f"an answer of layer {layer} is neither the old one nor the new one")

            for _ in range(10 * LAYERS):
                call()
            before, started = len(seconds), time.perf_counter()
            with ThreadPoolExecutor() as pool:
                update = pool.submit(client.update, folder)
                while not update.done():
                    call()
            took, usual = time.perf_counter() - started, statistics.median(seconds[:before])
            if any(layer["skipped"] for layer in update.result()):
                raise SystemExit("a changed layer was skipped")
            started = time.perf_counter()
            client.update(GRANITE)
            idle = time.perf_counter() - started
    table = [
        ["Calls during the update, all right", f"{len(seconds) - before}"],
        ["An ordinary call, ms", f"{1e3 * usual:.1f}"],
        ["The longest before the update, in ordinary calls", f"{max(seconds[:before]) / usual:.1f}"],
        ["The longest during it", f"{max(seconds[before:]) / usual:.1f}"],
        ["Loading, s", f"{loads[1]:.1f}"],
        ["The update under load, over loading", f"{took / loads[1]:.2f}"],
        ["An update with no load, over loading", f"{idle / loads[1]:.2f}"],
    ]
    print_table(["", ""], table)


if __name__ == "__main__":
    main()
