"""Builds the native CPU kernel. Everything else is in pyproject.toml."""

import importlib.util
import platform
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNEL = Path("moe_cluster/kernels/cpu")
X86_FLAGS = {
    "isa_avx2": ["-mavx2", "-mfma", "-mf16c"],
    "isa_avx512_bf16": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512bf16", "-mfma", "-Wno-maybe-uninitialized"],
}
FLAGS = {**X86_FLAGS, "isa_avx512_emulated": ["-O1"]}


class BuildKernel(build_ext):
    """Compiles each instruction set's file with its own flags; the library picks among them at run time."""

    def build_extension(self, ext: Extension) -> None:
        jaxlib = importlib.util.find_spec("jaxlib")
        if jaxlib and jaxlib.origin:
            ext.extra_compile_args += ["-isystem", str(Path(jaxlib.origin).parent / "include")]
        compile_all = self.compiler.compile

        def compile_each(sources: list[str], extra_postargs: list[str], **options: Any) -> list[str]:
            return [
                compile_all([source], extra_postargs=extra_postargs + FLAGS.get(Path(source).stem, []), **options)[0]
                for source in sources
            ]

        self.compiler.compile = compile_each  # type: ignore[method-assign,assignment]
        super().build_extension(ext)


on_x86 = platform.machine() == "x86_64"
kernel = Extension(
    "moe_cluster.kernels.cpu._experts",
    sources=[str(path) for path in sorted(KERNEL.glob("*.cc")) if on_x86 or path.stem not in X86_FLAGS],
    depends=[str(path) for path in sorted(KERNEL.glob("*.h"))],
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-Wno-psabi"],
    extra_link_args=["-pthread"],
    optional=True,  # without a compiler the package still installs, and uses the XLA kernel
)
setup(ext_modules=[kernel], cmdclass={"build_ext": BuildKernel})
