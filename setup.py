"""Builds the native CPU kernel. Everything else is in pyproject.toml."""

import importlib.util
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNEL = Path("moe_cluster/kernels/cpu")
AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mfma", "-Wno-maybe-uninitialized"]
# By processor: the files that are for it alone, and their flags.
OWN_FLAGS = {
    "x86_64": {
        "isa_avx2": ["-mavx2", "-mfma", "-mf16c"],
        "isa_avx512": AVX512,
        "isa_avx512_vnni": [*AVX512, "-mavx512vnni"],
        "isa_avx512_bf16": [*AVX512, "-mavx512vnni", "-mavx512bf16"],
    },
    "aarch64": {"isa_neon_dot": ["-march=armv8.2-a+dotprod"]},
}
PROCESSOR = platform.machine().replace("arm64", "aarch64")
FLAGS = {**OWN_FLAGS.get(PROCESSOR, {}), "isa_avx512_emulated": ["-O1"]}
FOREIGN = {name for files in OWN_FLAGS.values() for name in files} - set(FLAGS)


class BuildKernel(build_ext):
    """Compiles each instruction set's file with its own flags; the library picks among them at run time."""

    def build_extension(self, ext: Extension) -> None:
        jaxlib = importlib.util.find_spec("jaxlib")
        if jaxlib and jaxlib.origin:
            ext.extra_compile_args += ["-isystem", str(Path(jaxlib.origin).parent / "include")]
        compile_all = self.compiler.compile

        def compile_each(sources: list[str], extra_postargs: list[str], **options: Any) -> list[str]:
            def compile_one(source: str) -> str:
                flags = extra_postargs + FLAGS.get(Path(source).stem, [])
                return str(compile_all([source], extra_postargs=flags, **options)[0])

            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(compile_one, sources))

        self.compiler.compile = compile_each  # type: ignore[method-assign,assignment]
        super().build_extension(ext)


kernel = Extension(
    "moe_cluster.kernels.cpu._experts",
    sources=[str(path) for path in sorted(KERNEL.glob("*.cc")) if path.stem not in FOREIGN],
    depends=[str(path) for path in sorted(KERNEL.glob("*.h"))],
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-Wno-psabi"],
    extra_link_args=["-pthread"],
    optional=True,  # without a compiler the package still installs, and uses the XLA kernel
)
setup(ext_modules=[kernel], cmdclass={"build_ext": BuildKernel})
