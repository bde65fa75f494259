"""One granite layer, router included, beside a torch loop over experts. `python -m benchmarks.layer`"""

from dataclasses import dataclass

import jax
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import moe_cluster
from benchmarks.timing import GRANITE, medians, print_table
from moe_cluster.arrays import to_numpy
from moe_cluster.layer import moe

LAYERS = range(6)  # 600 MB in rotation, so that no weight stays in cache


@dataclass(frozen=True)
class TorchLayer:
    router: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor

    @classmethod
    def read(cls, layer: int, dtype: torch.dtype) -> "TorchLayer":
        with safe_open(hf_hub_download(GRANITE, "model.safetensors"), "pt") as file:
            names = ("router.layer", "input_linear", "output_linear")
            tensors = (file.get_tensor(f"model.layers.{layer}.block_sparse_moe.{name}.weight") for name in names)
            return cls(*(tensor.to(dtype, copy=True) for tensor in tensors))

    @torch.inference_mode()
    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        x = x.to(self.router.dtype)
        logits, ids = (x @ self.router.T).topk(8)
        gates, y = logits.float().softmax(-1).to(x.dtype), torch.zeros_like(x)
        for expert in ids.unique().tolist():
            rows, choices = torch.where(ids == expert)
            gate, up = (x[rows] @ self.gate_up[expert].T).chunk(2, dim=-1)
            y.index_add_(
                0, rows, (torch.nn.functional.silu(gate) * up) @ self.down[expert].T * gates[rows, choices, None]
            )
        return y


def main() -> None:
    experts = moe_cluster.load(GRANITE, LAYERS)
    plan, weights = experts.engine.plan, experts.engine.weights
    halves, singles = ([TorchLayer.read(n, dtype) for n in LAYERS] for dtype in (torch.bfloat16, torch.float32))

    def measure(tokens: int) -> list[str]:
        xs = list(torch.randn(7, tokens, 1024, generator=torch.Generator().manual_seed(0)).bfloat16())
        right = singles[0](xs[0])
        error = float(((experts.forward(0, xs[0]) - right).norm(dim=1) / right.norm(dim=1)).max())
        if not error < 1.5e-2:
            raise SystemExit(f"wrong by {error:.2g} at {tokens} tokens")
        arrays = [jax.device_put(to_numpy("x", x)) for x in xs]
        rivals = {
            "moe": lambda n: moe(arrays[n % 7], weights[n % len(LAYERS)], plan).block_until_ready(),
            "forward": lambda n: experts.forward(n % len(LAYERS), xs[n % 7]),
            "bfloat16": lambda n: halves[n % len(LAYERS)](xs[n % 7]),
            "float32": lambda n: singles[n % len(LAYERS)](xs[n % 7]),
        }
        ours, forward, *peers = medians(rivals, calls=max(1, min(60, 256 // tokens))).values()
        ratios = (f"{1e3 * peer:.2f} ({peer / ours:.1f}x, {peer / forward:.1f}x)" for peer in peers)
        return [f"{tokens:,}", f"{1e3 * ours:.2f}", f"{1e3 * forward:.2f}", *ratios]

    print(f"kernel {plan.kernel.name}; median ms, and each peer's over our two")
    header = ["Tokens", "`moe`", "`forward`", "torch loop, bfloat16", "torch loop, float32"]
    print_table(header, [*map(measure, (1, 16, 128, 1024))])


if __name__ == "__main__":
    main()
