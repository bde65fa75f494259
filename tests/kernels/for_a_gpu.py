"""Compiles or lowers the GPU kernel for a GPU that is not there, and prints what came of it as JSON."""

import json
import re
import sys
from dataclasses import replace
from functools import partial

import jax
import numpy as np

import tests.conftest  # noqa: F401  It gives JAX its devices.
from moe_cluster.kernels.gpu.grouped import _pack, prepare_product
from moe_cluster.kernels.select import select_kernel
from moe_cluster.layer import Choices, Plan, moe
from moe_cluster.layer.weights import abstract_weights
from moe_cluster.spec import ExpertSpec, Formats
from tests.kernels.test_gpu import EXPERTS
from tests.layers import DTYPES, FORMATS, GROUPED_FORMATS, layer_spec, plan_on, random_expert

POINTERS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "int8": "i8", "uint8": "u8", "int32": "i32"}


def compile_one(capability, format, dtype, tile):
    import triton
    from triton.backends.compiler import GPUTarget

    from moe_cluster.kernels.gpu.product import grouped_product

    expert = random_expert(np.random.default_rng(0), 512, ExpertSpec(256, formats=Formats.all(format)))
    weights = jax.tree.map(lambda leaf: leaf[None], _pack(expert.up, None))
    x, rows, slots = np.zeros((1, 512), DTYPES[dtype]), np.zeros(tile, np.int32), np.zeros(1, np.int32)
    launch, arrays = prepare_product(x, rows, slots, weights, format)
    types = [f"*{POINTERS[array.dtype.name]}" for array in (*arrays, launch.out)]
    signature = dict(zip(grouped_product.arg_names, types + ["constexpr"] * len(launch.constants), strict=True))
    aligned = {(n,): [["tt.divisibility", 16]] for n in range(len(types))}
    source = triton.compiler.ASTSource(grouped_product, signature, dict(launch.constants), aligned)
    options = {"num_warps": launch.num_warps, "num_stages": launch.num_stages}
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    return {
        "cubin_bytes": len(compiled.asm["cubin"]),
        "target": re.search(r"\.target (\w+)", compiled.asm["ptx"])[1],
        "shared_bytes": compiled.metadata.shared,
        "uses_tensor_cores": "mma" in compiled.asm["ptx"],
        "in_float32": launch.constants["IN_FLOAT32"],
    }


def compile_all(capability, scope):
    formats = [
        one for one in dict.fromkeys((*FORMATS, *GROUPED_FORMATS)) if not one.reordered and not (one.block or 0) % 16
    ]
    cases = [(format, dtype, tile) for format in formats for dtype in DTYPES for tile in (16, 64)]
    if scope == "sample":
        by_element = {format.element: format for format in formats}
        cases = [(by_element[name], "bfloat16", 64) for name in ("bfloat16", "fp8", "int4", "nvfp4")]
    return {f"{case[0]!r} {case[1:]}": compile_one(int(capability), *case) for case in cases}


class OnGpu(Plan):
    platform = "gpu"


def lower():
    import jax_triton

    jax_triton.triton_call = partial(jax_triton.triton_call, compute_capability=90)  # It would ask the first GPU.
    texts = []
    for experts in (EXPERTS["quantised"], EXPERTS["grouped"]):
        spec = layer_spec(hidden=256, num_experts=20, experts=experts, dtype="bfloat16")
        plan = plan_on("attn_dp=4", spec, Choices("gmm_ep", "all_to_all", "xla"))
        plan = OnGpu(**vars(replace(plan, kernel=select_kernel("auto", "cuda", threads=1))))
        traced = moe.trace(jax.ShapeDtypeStruct((64, spec.hidden), spec.dtype), abstract_weights(plan), plan)
        texts.append(traced.lower(lowering_platforms=("cuda",)).as_text())
    return texts


if __name__ == "__main__":
    print(json.dumps({"compile": compile_all, "lower": lower}[sys.argv[1]](*sys.argv[2:])))
