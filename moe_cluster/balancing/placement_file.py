"""Placements in a JSON file, with the model and the mesh that they were made for."""

import json
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from moe_cluster.calls import Description, LayerInfo
from moe_cluster.errors import ConfigError
from moe_cluster.planning.slots import check_placement

VERSION = 1


@dataclass(frozen=True, eq=False)
class Placements:
    model: str  # for people: a model is known by its routers, wherever its files lie
    mesh: str
    routers: Mapping[int, str]  # by layer
    tables: Mapping[int, np.ndarray]  # by layer: `[devices, slots of each]`

    @classmethod
    def of(cls, model: Description, mesh: str, tables: Mapping[int, np.ndarray]) -> "Placements":
        return cls(model.model, mesh, {layer: _router(model.layer(layer)) for layer in tables}, tables)

    def write(self, path: Path) -> None:
        """A reader sees the old file or the new one, whole."""
        layers = [
            {"layer": layer, "router": self.routers[layer], "devices": table.tolist()}
            for layer, table in self.tables.items()
        ]
        draft = path.parent / f".{path.name}.{secrets.token_hex(4)}"
        try:
            with draft.open("x") as file:
                json.dump({"version": VERSION, "model": self.model, "mesh": self.mesh, "layers": layers}, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            raise ConfigError(f"cannot write the placements to {path}: {error.strerror}") from error

    @classmethod
    def read(cls, path: Path) -> "Placements":
        try:
            stored = json.loads(path.read_bytes())
            version = stored["version"]
            found = cls._parse(stored) if version == VERSION else None
        except OSError as error:
            raise ConfigError(f"cannot read the placements in {path}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            raise ConfigError(f"{path} is not a file of placements ({error!r}); save it again") from error
        if found is None:
            raise ConfigError(f"{path} has version {version!r}, and this release reads version {VERSION}")
        return found

    @classmethod
    def _parse(cls, stored: dict[str, Any]) -> "Placements":
        tables = {int(entry["layer"]): np.array(entry["devices"]) for entry in stored["layers"]}
        if any(table.ndim != 2 or table.dtype.kind != "i" for table in tables.values()):
            raise ValueError("`devices` must be a list of lists of expert ids")
        routers = {int(entry["layer"]): entry["router"] for entry in stored["layers"]}
        return cls(str(stored["model"]), str(stored["mesh"]), routers, tables)

    def fitted(
        self, layers: tuple[LayerInfo, ...], mesh: str, shapes: Mapping[int, tuple[int, int]]
    ) -> dict[int, np.ndarray]:
        """The placement of each of `layers` that is here. `shapes` gives each layer's devices and slots of each."""
        served = [info for info in layers if info.layer in self.tables]
        if not served:
            raise ConfigError(f"the placements are for layers {list(self.tables)} of {self.model}, and none is served")
        for info in served:
            table, shape = self.tables[info.layer], shapes[info.layer]
            if self.routers[info.layer] != _router(info):
                raise ConfigError(f"the placements are for another model, {self.model}: layer {info.layer} differs")
            if self.mesh != mesh:
                raise ConfigError(f"the placements are for the mesh {self.mesh}, and this one is {mesh}")
            if table.shape != shape:
                sizes = "{} slots on each of {} devices"
                raise ConfigError(
                    f"the placements have {sizes.format(*table.shape[::-1])}, and this service has "
                    f"{sizes.format(*shape[::-1])}: give it the same --spare-slots and --backend"
                )
            try:
                check_placement(table.reshape(-1), info.num_experts, len(table), table.size)
            except ConfigError as error:
                raise ConfigError(f"the placement of layer {info.layer} is wrong: {error}") from None
        return {info.layer: self.tables[info.layer].reshape(-1).astype(np.int32) for info in served}


def _router(info: LayerInfo) -> str:
    return f"{info.hidden}x{info.num_experts}:{info.router_fingerprint}"
