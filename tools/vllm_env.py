"""Fills the environment that runs it with vLLM's own wheel, less what only a GPU needs, and with this project.

That is enough to build vLLM's models and call their MoE layers on a CPU. `vllm_kernels.py` adds what generating needs.
tpu-inference goes into a folder of its own: wherever it can be imported, it replaces many of vLLM's layers.
"""

import re
import subprocess
import sys
from importlib import invalidate_caches, metadata
from pathlib import Path

VLLM = "vllm==0.32.0"
TPU_INFERENCE = "tpu-inference==0.32.0"
TPU_FOLDER = Path(sys.prefix) / "tpu-inference"
TPU_NEEDS = re.compile(r"jax|flax|qwix|tokamax|torchax|tpu-info")  # of its dependencies, those that its models import
PROJECT = Path(__file__).resolve().parent.parent
# GPU kernels and loaders, audio and video. xgrammar is needed, but not the Triton that it asks for.
LEFT_OUT = re.compile(
    r"flashinfer|humming|nvidia|nvtx|pynv|quack|tilelang|tokenspeed|fastsafetensors|instanttensor"
    r"|opencv|torchaudio|torchcodec|xgrammar",
    re.IGNORECASE,
)


def install(*arguments: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    subprocess.run([*pip, *arguments], check=True)
    invalidate_caches()


def main() -> None:
    install("--no-deps", VLLM)
    needs = [need.replace("[image]", "") for need in metadata.requires("vllm") or () if "extra ==" not in need]
    install("--no-deps", *(need for need in needs if need.startswith("xgrammar")))
    install("--no-deps", f"--target={TPU_FOLDER}", "--upgrade", TPU_INFERENCE)
    (tpu_inference,) = metadata.distributions(path=[str(TPU_FOLDER)])
    needs += filter(TPU_NEEDS.match, tpu_inference.requires or ())
    for_tests = ["accelerate", "hypothesis", "pytest", "pytest-timeout", "pytest-xdist"]
    install(*(need for need in needs if not LEFT_OUT.match(need)), *for_tests, "--editable", f"{PROJECT}[server]")


if __name__ == "__main__":
    main()
