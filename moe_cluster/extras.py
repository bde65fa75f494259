"""Turns a missing optional dependency into advice."""

from collections.abc import Iterator
from contextlib import contextmanager

from moe_cluster.errors import ConfigError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f"install moe-cluster with its `{extra}` extra, as in `pip install '.[{extra}]'`"
        raise ConfigError(f"{error.name} is not installed; {remedy}") from error
