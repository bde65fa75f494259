"""Imports torchax, whose tables name operators on named tensors that torch 2.13 has removed."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from moe_cluster.errors import require_private_names

_TORCH = "'torch<2.14'"
_NAMED = re.compile("dimname|(^|_)names($|_)", re.IGNORECASE)


@contextmanager
def _placeholders_for_named_operators() -> Iterator[None]:
    """Each is a key in a table, and matches no operator that can be called."""
    require_private_names(torch._ops, "OpOverloadPacket", library=_TORCH)
    packet = torch._ops.OpOverloadPacket
    require_private_names(packet, "__getattr__", library=_TORCH)
    look_up = packet.__getattr__
    packet.__getattr__ = lambda self, name: object() if _NAMED.search(name) else look_up(self, name)
    try:
        yield
    finally:
        packet.__getattr__ = look_up


def _import_torchax() -> Any:
    if not hasattr(torch.ops.aten.prod, "dim_Dimname"):
        with _placeholders_for_named_operators():
            importlib.import_module("torchax.decompositions")  # torchax imports this table only when first used
    return importlib.import_module("torchax")


torchax = _import_torchax()
