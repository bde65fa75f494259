"""An update of granite under steady load. `python -m benchmarks.service.update`

The new weights are granite's with every expert's output doubled, so each pass must be the old one or twice that.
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

LAYERS = 24


def write_doubled(base: Path, folder: Path) -> None:
    shutil.copy(base / "config.json", folder)
    tensors = {name: tensor for file in base.glob("*.safetensors") for name, tensor in load_file(file).items()}
    ours = {name: t * 2 if "output_linear" in name else t for name, t in tensors.items() if "block_sparse_moe" in name}
    save_file(ours, folder / "model.safetensors")


def measure(tokens: int) -> list[str]:
    base, x = Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"])), rows(tokens, 1024)
    with tempfile.TemporaryDirectory() as folder:
        write_doubled(base, Path(folder))
        loads = []
        for _ in range(2):  # The first also starts JAX.
            started = time.perf_counter()
            moe_cluster.load(folder).close()
            loads.append(time.perf_counter() - started)
        with service(GRANITE, max_batch_tokens=16) as address, moe_cluster.Client(address, retries=False) as client:
            old, seconds = [client.forward(layer, x) for layer in range(LAYERS)], list[float]()

            def one_pass() -> None:
                started = time.perf_counter()
                new = [client.forward(layer, x) for layer in range(LAYERS)]
                seconds.append(time.perf_counter() - started)
                if not any(np.array_equal(new, np.stack(old) * factor) for factor in (1, 2)):
                    raise SystemExit("a pass is neither the old model's nor the new one's")

            for _ in range(10):
                one_pass()
            usual, started = statistics.median(seconds), time.perf_counter()
            with ThreadPoolExecutor() as pool:
                update = pool.submit(client.update, folder)
                while not update.done():
                    one_pass()
            took = time.perf_counter() - started
            if any(layer["skipped"] for layer in update.result()):
                raise SystemExit("a changed layer was skipped")
            pause = client.status()["updates"][-1]["pause_seconds"]
    figures = 1e3 * usual, pause / usual, max(seconds) / usual, took / loads[1]
    return [str(tokens), *(f"{figure:.1f}" for figure in figures)]


def main() -> None:
    columns = ["Tokens", "A pass, ms", "The pause, in passes", "The longest pass", "The update over loading"]
    print_table(columns, [measure(tokens) for tokens in (1, 16)])


if __name__ == "__main__":
    main()
