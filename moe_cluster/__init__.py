"""Serves Mixture-of-Experts layers. Importing this package imports neither JAX nor Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from moe_cluster.calls import Description, Experts, LayerInfo, Limits, Receipt
from moe_cluster.errors import (
    CancelledError,
    CheckpointError,
    ClusterError,
    ConfigError,
    DeadlineExceededError,
    Error,
    GradientError,
    InternalError,
    InvalidArgumentError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    WeightsChangedError,
    needs_extra,
    own_errors,
)
from moe_cluster.transport.credentials import Tls

if TYPE_CHECKING:
    from moe_cluster import integrations
    from moe_cluster.client import AsyncClient, Client
    from moe_cluster.runtime.local import load
    from moe_cluster.service import Service, ServiceConfig, serve

__all__ = [
    "AsyncClient",
    "CancelledError",
    "CheckpointError",
    "Client",
    "ClusterError",
    "ConfigError",
    "DeadlineExceededError",
    "Description",
    "Error",
    "Experts",
    "GradientError",
    "InternalError",
    "InvalidArgumentError",
    "LayerInfo",
    "Limits",
    "PermissionDeniedError",
    "Receipt",
    "ResourceExhaustedError",
    "Service",
    "ServiceConfig",
    "Tls",
    "UnauthenticatedError",
    "UnavailableError",
    "WeightsChangedError",
    "integrations",
    "load",
    "own_errors",
    "serve",
]

# These are imported when they are first named, since each needs packages that the others do not.
_HOMES = {"AsyncClient": "client", "Client": "client", "load": "runtime.local"}
_HOMES |= dict.fromkeys(("Service", "ServiceConfig", "serve"), "service")


def __getattr__(name: str) -> Any:
    if name == "integrations":
        return importlib.import_module("moe_cluster.integrations")
    if name not in _HOMES:
        raise AttributeError(f"module 'moe_cluster' has no attribute {name!r}")
    with needs_extra("local"):
        return getattr(importlib.import_module(f"moe_cluster.{_HOMES[name]}"), name)
