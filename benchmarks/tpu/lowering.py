"""Lowers a layer for TPUs, which needs neither a TPU nor libtpu.

    plan = make_plan(spec, stand_in_mesh("v6e", MeshShape(attn_dp=16)), Choices("fused_ep"))
    lowered = lower_layer(plan, tokens=128)

Lowering traces the kernels for the chip's VMEM and turns them into Mosaic, the TPU compiler's input. It finds what
Pallas cannot express. Only compiling finds a layout that Mosaic refuses, or a kernel that overflows VMEM.
"""

import base64
import hashlib
import json
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field, fields

import numpy as np
from jax.interpreters import mlir
from jax.sharding import Mesh
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager
from jaxlib.mosaic.python import tpu

from moe_cluster.layer import Plan
from moe_cluster.layer.offline import trace_layer
from moe_cluster.spec import AXES, MeshShape

# What JAX calls each chip, and the TensorCores in one of its devices.
_KINDS = {"v5e": ("TPU v5 lite", 1), "v5p": ("TPU v5", 2), "v6e": ("TPU v6 lite", 1), "v7x": ("TPU7x", 1)}


@dataclass(frozen=True)
class MosaicKernel:
    name: str
    body: str = field(repr=False)  # Mosaic's text, without source locations
    options: str = field(repr=False)  # what else the compiler is told, such as the VMEM limit

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256((self.options + self.body).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class LoweredLayer:
    kernels: tuple[MosaicKernel, ...]  # in the program's order
    text: str = field(repr=False)  # the whole program's StableHLO


@dataclass(frozen=True)
class _StandIn:
    """As much of a device as `make_plan` and `Mesh.abstract_mesh` read."""

    id: int
    device_kind: str
    num_cores: int
    platform: str = "tpu"
    process_index: int = 0


class _AbstractPlan(Plan):
    """A plan on an abstract mesh, which has no devices to ask for their platform."""

    platform = "tpu"


def stand_in_mesh(chip: str, shape: MeshShape) -> Mesh:
    """A mesh of `v5e`, `v5p`, `v6e` or `v7x` devices that can be planned for and lowered for."""
    devices = [_StandIn(number, *_KINDS[chip]) for number in range(shape.devices)]
    return Mesh(np.array(devices).reshape(astuple(shape)), AXES)


def lower_layer(plan: Plan, tokens: int) -> LoweredLayer:
    """The program that `compile_layer` would give to the TPU compiler."""
    parts = {part.name: getattr(plan, part.name) for part in fields(plan)} | {"mesh": plan.mesh.abstract_mesh}
    lowered = trace_layer(_AbstractPlan(**parts), tokens).lower(lowering_platforms=("tpu",))
    module = lowered.compiler_ir()
    assert module is not None
    return LoweredLayer(tuple(map(_kernel, _mosaic_calls(module.operation))), lowered.as_text())


def _mosaic_calls(operation: ir.Operation) -> Iterator[ir.Operation]:
    for inner in (view.operation for region in operation.regions for block in region for view in block):
        if inner.name == "stablehlo.custom_call" and _text(inner, "call_target_name") == "tpu_custom_call":
            yield inner
        yield from _mosaic_calls(inner)


def _kernel(call: ir.Operation) -> MosaicKernel:
    config = json.loads(_text(call, "backend_config"))
    config["custom_call_config"].pop("debug_locations", None)  # JAX 0.12 keeps the source locations here
    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True  # the serialised form is a dialect of its own
        body = ir.Module.parse(base64.b64decode(config["custom_call_config"].pop("body"))).operation
        PassManager.parse("builtin.module(mosaic-serde{serialize=false})").run(body)
        text = str(body.get_asm(enable_debug_info=False))
    aliases = call.attributes["output_operand_aliases"] if "output_operand_aliases" in call.attributes else ""  # noqa: SIM401
    return MosaicKernel(_text(call, "kernel_name"), text, f"{json.dumps(config, sort_keys=True)} {aliases}\n")


def _text(operation: ir.Operation, attribute: str) -> str:
    return str(ir.StringAttr(operation.attributes[attribute]).value)
