"""Flags that several commands share, and the types of their values."""

import argparse
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, get_args

from moe_cluster.errors import ConfigError
from moe_cluster.quantize import TARGETS
from moe_cluster.spec import Backend, ComputeDtype, Exchange, MeshShape

if TYPE_CHECKING:
    from moe_cluster.checkpoint import ModelOptions

_MOST_LAYERS = 10_000


def parsed_by(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse hides the message of any error but its own."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ConfigError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"expected a whole number {bounds}, got {text!r}")
        return int(text)

    return convert


def seconds(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text.strip()) or float(text) <= 0:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, got {text!r}")
    return float(text)


def layer_list(text: str) -> tuple[int, ...]:
    layers: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", item)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MOST_LAYERS:
            raise argparse.ArgumentTypeError(f"expected layers and ranges such as 0-3,7, got {item.strip()!r}")
        layers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return tuple(layers)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--revision", help="a branch, tag or commit on Hugging Face; a token comes from HF_TOKEN")
    add("--layers", type=layer_list, metavar="0-3,7", help="default: every MoE layer")
    add("--dtype", choices=get_args(ComputeDtype), help="to compute in; default: the checkpoint's")
    add("--quantize", choices=TARGETS, help="round float experts to this while loading")


def add_layout_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("layout").add_argument
    add("--mesh", type=parsed_by(MeshShape.parse), metavar="AXIS=N,...", help="over data, attn_dp, expert and model")
    add("--backend", choices=("auto", *get_args(Backend)), default="auto")
    add("--exchange", choices=("auto", *get_args(Exchange)), default="auto")
    add("--max-batch-tokens", type=whole_number(1), default=2048, metavar="N", help="in one step (%(default)s)")


def model_options(options: argparse.Namespace, load_format: str) -> "ModelOptions":
    from moe_cluster.checkpoint import ModelOptions

    return ModelOptions(options.layers, options.dtype, options.quantize, load_format, options.revision)
