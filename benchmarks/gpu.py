"""One Qwen3-235B layer's experts on one GPU, beside torch's grouped matmul. `python -m benchmarks.gpu`"""

import argparse
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs room too

import jax
import numpy as np
import torch

from benchmarks.timing import medians, print_table
from moe_cluster.arrays import to_numpy
from moe_cluster.formats import Matrix
from moe_cluster.kernels.contract import Routes
from moe_cluster.kernels.select import select_kernel
from moe_cluster.spec import ExpertSpec
from moe_cluster.weights import Expert

TOP_K = 8


def torch_experts(x: torch.Tensor, ids: torch.Tensor, gates: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    gate_up, down = (stack.transpose(1, 2) for stack in weights)
    slots, order = ids.flatten().sort()
    ends = torch.searchsorted(slots, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch.nn.functional.grouped_mm(x[order // TOP_K], gate_up, offs=ends).chunk(2, dim=1)
    pairs = torch.nn.functional.grouped_mm(torch.nn.functional.silu(gate) * up, down, offs=ends)
    return (pairs[order.argsort()].unflatten(0, ids.shape) * gates[..., None].to(x.dtype)).sum(dim=1)


def matrix(weights: torch.Tensor) -> Matrix:
    return Matrix.of(to_numpy("weights", weights.cpu()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only to check this script, which a CPU can do")
    tiny, on_gpu = parser.parse_args().tiny, jax.default_backend() == "gpu" and torch.cuda.is_available()
    if not on_gpu and not tiny:
        raise SystemExit("both JAX and torch must see a GPU")
    count, hidden, width = (16, 64, 64) if tiny else (128, 4096, 1536)
    torch.set_default_device("cuda" if on_gpu else "cpu")
    torch.manual_seed(0)
    shapes = ((count, 2 * width, hidden), (count, hidden, width))
    theirs = [torch.randn(shape, dtype=torch.bfloat16) / shape[2] ** 0.5 for shape in shapes]
    kernel = select_kernel("triton", jax.default_backend(), threads=1)
    packed = [
        kernel.pack(Expert(matrix(gate_up[:width]), matrix(gate_up[width:]), matrix(down)))
        for gate_up, down in zip(*theirs, strict=True)
    ]
    ours = jax.tree.map(lambda *leaves: jax.device_put(np.stack(leaves)), *packed)
    experts = jax.jit(lambda x, routes, weights: kernel.experts(x, routes, weights, ExpertSpec(width)))

    def measure(tokens: int) -> list[str]:
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16)
        routings = [torch.rand(tokens, count).topk(TOP_K) for _ in range(16)]  # so that no weight stays in cache
        rows = jax.device_put(to_numpy("x", x.cpu()))
        routes = [jax.device_put(Routes(ids.int().cpu().numpy(), gates.cpu().numpy())) for gates, ids in routings]

        def peer(n: int) -> torch.Tensor:
            y = torch_experts(x, routings[n % 16].indices, routings[n % 16].values, theirs)
            if on_gpu:
                torch.cuda.synchronize()
            return y

        right, y = peer(0).float().cpu().numpy(), np.asarray(experts(rows, routes[0], ours), np.float32)
        if not (error := (np.linalg.norm(y - right, axis=1) / np.linalg.norm(right, axis=1)).max()) < 2e-2:
            raise SystemExit(f"wrong by {error:.2g} at {tokens} tokens")
        rivals = {"ours": lambda n: experts(rows, routes[n % 16], ours).block_until_ready(), "torch": peer}
        own, other = medians(rivals, calls=1 if tiny else 32).values()
        return [f"{tokens:,}", f"{1e3 * own:.3f}", f"{1e3 * other:.3f}", f"{other / own:.2f}x"]

    print(f"{jax.devices()[0].device_kind}, kernel {kernel.name}; median ms")
    sizes = (16,) if tiny else (1, 16, 128, 1024, 8192)
    print_table(["Tokens", "ours", "torch `grouped_mm`", "torch over ours"], [*map(measure, sizes)])


if __name__ == "__main__":
    main()
