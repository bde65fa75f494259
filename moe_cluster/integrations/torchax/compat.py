"""Imports torchax, whose tables name operators on named tensors that torch 2.13 has removed."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_NAMED = re.compile("dimname|(^|_)names($|_)", re.IGNORECASE)


@contextmanager
def _placeholders_for_named_operators() -> Iterator[None]:
    """Each is a key in a table, and matches no operator that can be called."""
    packet = torch._ops.OpOverloadPacket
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
