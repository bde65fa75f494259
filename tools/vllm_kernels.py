"""Compiles, from vLLM's source package, the CPU kernels that granite needs, into the environment that runs it.

vLLM's wheel has GPU kernels only, and its own CPU build fetches oneDNN from outside any package. This builds the
AVX2 kernels without oneDNN, so dense layers use torch's. A run that is interrupted resumes where it stopped.
"""

import importlib.util
import os
import platform
import re
import runpy
import subprocess
import sys
import sysconfig
import tarfile
from importlib import metadata
from pathlib import Path

import torch

BUILD = Path(sys.prefix) / "vllm-kernels"
HEAD_SIZES = [64]  # granite's; each further one is compiled separately
OPS = {
    "activation": ["silu_and_mul"],
    "layernorm": ["rms_norm", "fused_add_rms_norm"],
    "pos_encoding": ["rotary_embedding"],
    "utils": ["init_cpu_memory_env", "compute_slot_mapping_kernel_impl"],
    "cpu_attn": ["get_scheduler_metadata", "cpu_attn_reshape_and_cache", "cpu_attention_with_kv_cache"],
    "cpu_fused_moe": ["prepack_moe_weight", "cpu_fused_moe"],
    "spec_decode_utils": [
        *("eagle_prepare_inputs_padded_kernel_impl", "eagle_prepare_next_token_padded_kernel_impl"),
        *("eagle_step_slot_mapping_metadata_kernel_impl", "copy_and_expand_eagle_inputs_kernel_impl"),
        *("rejection_greedy_sample_kernel_impl", "expand_kernel_impl"),
    ],
    "sampling_kernels": ["greedy_argmax", "fused_gumbel_argmax"],
}
FLAGS = ["-std=c++20", "-O2", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-w"]
DEFINES = ["-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DTORCH_EXTENSION_NAME=_C"]
COMPILER = os.environ.get("CXX", "c++")
TORCH = Path(torch.__file__).parent


def fetch_sources() -> Path:
    version = metadata.version("vllm")
    archive, sources = BUILD / f"vllm-{version}.tar.gz", BUILD / f"vllm-{version}" / "csrc"
    if not archive.exists():
        pip = [sys.executable, "-m", "pip", "--quiet"]
        subprocess.run(
            [*pip, "install", "--no-warn-conflicts", "setuptools-rust", "setuptools-scm", "wheel"], check=True
        )
        # pip asks the package's setup.py for its version; these keep that from looking for a GPU.
        settings = {**os.environ, "VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": version}
        source_only = ["--no-deps", "--no-binary=vllm", "--no-build-isolation", f"--dest={BUILD}"]
        subprocess.run([*pip, "download", *source_only, f"vllm=={version}"], check=True, env=settings)
    with tarfile.open(archive) as tar:
        wanted = [member for member in tar if member.name.startswith(f"vllm-{version}/csrc/")]
        tar.extractall(BUILD, wanted, filter="data")
    return sources


def keep_needed_parts(cpu: Path) -> None:
    generate = runpy.run_path(str(cpu / "generate_cpu_attn_dispatch.py"))["generate_header_file"]
    generate.__globals__.update(HEAD_DIMS_32=HEAD_SIZES, HEAD_DIMS_16=[])
    (cpu / "cpu_attn_dispatch_generated.h").write_text(generate())
    bindings, needed = cpu / "torch_bindings.cpp", {op for ops in OPS.values() for op in ops}
    registration = re.compile(r'ops\.(?:def|impl)\(\s*"(\w+)[^;]*;')
    bindings.write_text(registration.sub(lambda found: found[0] if found[1] in needed else "", bindings.read_text()))


def compile_once(sources: Path, name: str) -> Path:
    done, partial = BUILD / f"{name}.o", BUILD / f"{name}.partial"
    if not done.exists():
        print(f"compiling {name}.cpp", flush=True)
        headers = [sources, TORCH / "include", TORCH / "include/torch/csrc/api/include", sysconfig.get_path("include")]
        options = [*FLAGS, *DEFINES, *(f"-I{folder}" for folder in headers)]
        subprocess.run([COMPILER, *options, "-c", sources / "cpu" / f"{name}.cpp", "-o", partial], check=True)
        partial.rename(done)
    return done


def link(objects: list[Path], package: Path) -> None:
    """vLLM imports the library by a name that depends on the CPU."""
    wide = "_C" if torch.cpu._is_avx512_bf16_supported() else "_C_AVX512"
    library = package / f"{wide if torch.cpu._is_avx512_supported() else '_C_AVX2'}.so"
    libraries = [f"-L{TORCH / 'lib'}", "-lc10", "-ltorch", "-ltorch_cpu"]
    subprocess.run([COMPILER, "-shared", "-fopenmp", *objects, *libraries, "-o", library], check=True)


def mend_slot_mapping(package: Path) -> None:
    """Without Triton vLLM 0.32.0 calls a fallback that still takes two arguments which its caller has dropped."""
    file = package / "utils" / "cpu_triton_utils.py"
    text = file.read_text()
    if "BLOCKS_PER_KV_BLOCK" in text:
        text = text.replace("    block_size: int,\n", "", 1).replace("    BLOCKS_PER_KV_BLOCK: int = 1,\n", "", 1)
        file.write_text(re.sub(r"if BLOCKS_PER_KV_BLOCK != 1:\n.*", "block_size = KV_CACHE_BLOCK_SIZE", text, count=1))


def main() -> None:
    if platform.machine() != "x86_64" or torch.cpu._is_amx_tile_supported():
        sys.exit("this build is for x86-64 CPUs without AMX; on this one, use vLLM's own CPU build")
    vllm = importlib.util.find_spec("vllm")
    if vllm is None or vllm.origin is None:
        sys.exit("vLLM is not installed here; run `make test-vllm-generate`")
    sources, package = fetch_sources(), Path(vllm.origin).parent
    keep_needed_parts(sources / "cpu")
    (BUILD / "torch_bindings.o").unlink(missing_ok=True)  # It depends on `OPS`.
    link([compile_once(sources, name) for name in [*OPS, "torch_bindings"]], package)
    mend_slot_mapping(package)


if __name__ == "__main__":
    main()
