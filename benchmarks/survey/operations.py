"""Start-up, `update`, `export`, `plan` and `status`, at ten times the layers and at ten times the experts.

Work on weights may take ten times as long then, and `plan` no longer. The experts are tiny, to show what else it costs.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import transformers

import moe_cluster
from benchmarks.service.rig import service
from benchmarks.survey.gaps import TINY_SHAPE, Gap, Scope

_SMALL = 6, 32  # layers, and experts in each
_LARGER = {"60 layers": (60, 32), "320 experts": (6, 320)}


def gaps(scope: Scope) -> Iterator[Gap]:
    small = _seconds(*_SMALL)
    for size, shape in list(_LARGER.items())[: 1 if scope.quick else None]:
        for name, seconds in _seconds(*shape).items():
            if name == "`plan`":
                yield Gap(name, size, seconds, "a tenth of the model", small[name])
            else:
                yield Gap(name, size, seconds, "ten times a tenth of the model", 10 * small[name])


def _seconds(layers: int, experts: int) -> dict[str, float]:
    seconds = {}

    @contextmanager
    def timing(name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - started

    def command(name: str, *arguments: str) -> None:
        with timing(f"`{name}`"):
            subprocess.run([sys.executable, "-m", "moe_cluster", name, *arguments], check=True, capture_output=True)

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="moe-survey-"))
        old, new = (_write_model(f"{folder}/{seed}", layers, experts, seed) for seed in (0, 1))
        command("plan", old)
        command("export", old, f"{folder}/export", "--quantize", "int8")
        with timing("`load`"):
            moe_cluster.load(old, mesh="data=1").close()
        with timing("start-up"):
            address = stack.enter_context(service(old))
        client = stack.enter_context(moe_cluster.Client(address))
        with timing("`update`"):
            client.update(new)
        with timing("ten of `status`"):
            for _ in range(10):
                client.status()
    return seconds


def _write_model(folder: str, layers: int, experts: int, seed: int) -> str:
    rest = {"vocab_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    settings = TINY_SHAPE | rest | {"num_hidden_layers": layers, "num_experts": experts}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
