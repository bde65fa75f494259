"""What the survey's parts share: a measured gap, random layers from a config, and inputs."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.timing import medians

GRANITE_SHAPE = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "hidden_size": 1024,
    "moe_intermediate_size": 512,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 6,  # in rotation, so that no weight stays in cache
}
TINY_SHAPE = GRANITE_SHAPE | {"hidden_size": 256, "moe_intermediate_size": 64}
INPUTS = 7  # that take turns; a prime, so that each meets every layer

Rival = Callable[[int], Any]


class Scope(NamedTuple):
    tokens: list[int]
    quick: bool
    models: list[Path]


class Gap(NamedTuple):
    what: str
    size: str
    seconds: float
    yardstick: str
    yardstick_seconds: float

    @property
    def ratio(self) -> float:
        return self.seconds / self.yardstick_seconds

    def cells(self) -> list[str]:
        return [self.what, self.size, f"{1e3 * self.seconds:,.2f}", f"{self.ratio:.2f}", self.yardstick]


def in_turns(rivals: Mapping[str, Rival], tokens: int, prefix: str = "") -> Iterator[Gap]:
    """The first rival is the others' yardstick."""
    (yardstick, least), *others = medians(rivals, calls=30 if tokens < 1000 else 1, rounds=3).items()
    for name, seconds in others:
        yield Gap(prefix + name, counted(tokens), seconds, yardstick, least)


def counted(tokens: int) -> str:
    return f"{tokens:,} token{'s' * (tokens > 1)}"


@contextmanager
def config_folder(config: Mapping[str, object]) -> Iterator[str]:
    """For `load_format="dummy"`."""
    with tempfile.TemporaryDirectory(prefix="moe-survey-") as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


def random_rows(tokens: int, width: int) -> list[torch.Tensor]:
    return list(torch.randn(INPUTS, tokens, width, generator=torch.Generator().manual_seed(0)).bfloat16())


def random_routes(tokens: int, experts: int, top_k: int, skewed: bool = False) -> list[dict[str, torch.Tensor]]:
    """When `skewed`, an expert is chosen about as often as the inverse of its rank."""
    odds = (1 / torch.arange(1, experts + 1) if skewed else torch.ones(experts)).expand(tokens, -1)
    generator = torch.Generator().manual_seed(0)
    choices = (torch.multinomial(odds, top_k, generator=generator).int() for _ in range(INPUTS))
    return [{"topk_ids": ids, "topk_weights": torch.full(ids.shape, 1 / top_k)} for ids in choices]
