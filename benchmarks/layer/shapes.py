"""The layers that are timed, and inputs that route as wanted."""

import functools
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.timing import GRANITE, prose

SHAPES = ("granite", "Qwen3-30B-A3B", "gpt-oss-20b")
GRANITE_LAYERS = 6  # 600 MB in rotation, so that no weight stays in cache. The others' one layer is larger than that
TOKENS = (1, 16, 128, 1024)
POOL_TOKENS = 2048
_FOLDER = Path("build/benchmarks")
_SMALL_BESIDES = {"num_hidden_layers": 1, "vocab_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
_CONFIGS = {
    "Qwen3-30B-A3B": lambda: transformers.Qwen3MoeConfig(
        hidden_size=2048, moe_intermediate_size=768, num_experts=128, norm_topk_prob=True, **_SMALL_BESIDES
    ),
    "gpt-oss-20b": lambda: transformers.GptOssConfig(
        hidden_size=2880, intermediate_size=2880, num_local_experts=32, num_experts_per_tok=4, **_SMALL_BESIDES
    ),
}


def checkpoint(shape: str) -> str:
    """Granite itself; for the others, one layer of random bfloat16 weights, written once."""
    if shape == "granite":
        return GRANITE
    if not (folder := _FOLDER / shape).exists():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(_CONFIGS[shape](), dtype=torch.bfloat16)
        for parameter in model.model.layers[0].mlp.parameters():
            parameter.data.normal_(0, 0.02)
        model.save_pretrained(draft := folder.with_name("draft"))
        draft.rename(folder)
    return str(folder)


def stock_blocks(shape: str) -> list[Any]:
    """transformers' own, as `from_pretrained` makes them by default."""
    layers = GRANITE_LAYERS if shape == "granite" else 1
    model = transformers.AutoModel.from_pretrained(checkpoint(shape), dtype=torch.bfloat16, num_hidden_layers=layers)
    blocks = [block for layer in model.layers for block in layer.children() if hasattr(block, "experts")]
    for parameter in (parameter for block in blocks for parameter in block.parameters()):
        parameter.data = parameter.data.clone()  # out of the mapped file
    return blocks


def router_of(block: Any) -> Any:
    return block.router if hasattr(block, "router") else block.gate


def chosen(block: Any, x: torch.Tensor, top_k: int) -> torch.Tensor:
    """The experts of each row."""
    return (x.float() @ router_of(block).weight.float().T).topk(top_k).indices


def inputs(block: Any, number: int, routing: str) -> torch.Tensor:
    """Random rows, moved just enough that the block's router gives independent logits, or granite's on prose.

    128 experts take the logits of four of granite's layers, side by side.
    """
    weight, generator = router_of(block).weight.float(), torch.Generator().manual_seed(number)
    experts, hidden = weight.shape
    wanted = torch.randn(POOL_TOKENS, experts, generator=generator)
    if routing == "real":
        wanted = torch.cat(list(_granite_logits()[number : number + experts // 32]), dim=1)
    x = torch.randn(POOL_TOKENS, hidden, generator=generator)
    return (x + (wanted - x @ weight.T) @ torch.linalg.pinv(weight).T).bfloat16()


def calls(pools: list[torch.Tensor], tokens: int) -> list[tuple[int, torch.Tensor]]:
    """Each call's layer and rows, from each layer's `inputs`."""
    # A stride that is prime, so that successive calls take tokens from far apart.
    starts = [turn * 733 % (POOL_TOKENS - tokens) for turn in range(120 if tokens < 128 else 12)]
    return [(n % len(pools), pools[n % len(pools)][start : start + tokens]) for n, start in enumerate(starts)]


@functools.cache
def _granite_logits() -> torch.Tensor:
    """`[layers, tokens, 32]`, on prose."""
    if not (file := _FOLDER / "granite-logits.pt").exists():
        model = transformers.AutoModel.from_pretrained(GRANITE, dtype=torch.float32, num_hidden_layers=GRANITE_LAYERS)
        tokenizer, seen = transformers.AutoTokenizer.from_pretrained(GRANITE), []
        for layer in model.layers:
            layer.block_sparse_moe.register_forward_pre_hook(
                lambda block, given: seen.append(given[0].flatten(0, 1) @ block.router.weight.T)
            )
        model(torch.tensor(prose(tokenizer, POOL_TOKENS)).view(4, -1))
        _FOLDER.mkdir(parents=True, exist_ok=True)
        torch.save(torch.stack(seen), file)
    return torch.load(file)
