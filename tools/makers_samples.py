"""Writes tests/checkpoint/makers.safetensors: one small expert in each spelling, by that format's own package.

Beside each matrix lies its product with a few inputs, after the same package has decoded it. The tests then need none
of the packages. To run this, add them to the development environment without their GPU dependencies:

    pip install --no-deps --target FOLDER compressed-tensors==0.21.0 nvidia-modelopt==0.49.0 auto-gptq==0.7.1 \\
        autoawq==0.2.7.post3 loguru omegaconf antlr4-python3-runtime==4.9.3 'pulp<4' nvidia-ml-py ninja
    PYTHONPATH=FOLDER python tools/makers_samples.py
"""

import importlib.util
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import compressors
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme, dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import save_file
from transformers import AwqConfig, GPTQConfig
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

HIDDEN, WIDTH = 64, 96
Coded = tuple[dict[str, torch.Tensor], torch.Tensor]  # a matrix's tensors as stored, and as decoded
Sample = tuple[dict[str, Any], Callable[[torch.Tensor], Coded]]  # a quantization_config, and its encoder


def compressed_tensors(format: str, **settings: Any) -> Sample:
    weights = QuantizationArgs(**settings)
    scheme = QuantizationScheme(targets=[r"re:.*experts.*"], weights=weights, format=format)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format, quantization_status="compressed")
    compressor = compressors.BaseCompressor.get_value_from_registry(format)

    def encode(weight: torch.Tensor) -> Coded:
        groups = weight.unflatten(1, (-1, weights.group_size or weight.shape[1]))
        whole = generate_gparam(weight.min(), weight.max()) if "nvfp4" in format else None
        scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), weights, whole)
        scale = scale.bfloat16().float() if weights.type == "int" else scale
        given = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
        stored = compressor.compress(given | ({} if whole is None else {"weight_global_scale": whole}), scheme)
        if whole is not None:  # Its own `decompress` rounds to bfloat16.
            codes = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape).float()
            return stored, dequantize(codes, stored["weight_scale"].float(), args=weights, global_scale=whole)
        decoded = compressor.decompress(stored, scheme)["weight"]
        return stored | ({"weight_scale": scale.bfloat16()} if weights.type == "int" else {}), decoded

    return config.model_dump(mode="json"), encode


def in_activation_order(sample: Sample) -> Sample:
    """As compressed-tensors wrote `actorder: group` up to 0.13. Later releases refuse it, so it is shuffled here."""
    settings, plain = sample
    weights = settings["config_groups"]["group_0"]["weights"]
    weights["actorder"] = "group"

    def encode(weight: torch.Tensor) -> Coded:
        (stored, decoded), places = plain(weight), torch.randperm(weight.shape[1])
        packed = pack_to_int32(unpack_from_int32(stored["weight_packed"], 4, weight.shape)[:, places], 4)
        groups = (places // weights["group_size"]).int()
        return stored | {"weight_packed": packed, "weight_g_idx": groups}, decoded[:, places]

    return settings, encode


def modelopt(algorithm: str) -> Sample:
    def encode(weight: torch.Tensor) -> Coded:
        more: dict[str, Any] = {}
        if algorithm == "NVFP4":
            coded, scale, whole = NVFP4QTensor.quantize(weight, 16)
            more = {"double_scale": whole, "block_sizes": {-1: 16}}
        elif algorithm == "MXFP8":
            coded, scale = MXFP8QTensor.quantize(weight)
        else:
            coded, scale = FP8QTensor.quantize(weight, axis=None if algorithm == "FP8" else 0)
        stored = {"weight": coded._quantized_data, "weight_scale": scale.squeeze(), "input_scale": torch.tensor(0.1)}
        return stored | ({"weight_scale_2": whole} if more else {}), coded.dequantize(scale=scale, **more)

    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["*mlp.gate"]}, encode


def deepseek_v4() -> Sample:
    def encode(weight: torch.Tensor) -> Coded:
        outputs, inputs = weight.shape
        codes = torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8)
        scales = torch.randint(120, 124, (outputs, inputs // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu)
        return {"weight": codes, "scale": scales}, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)

    return {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128], "expert_dtype": "fp4"}, encode


def gptq(bits: int, sym: bool, desc_act: bool, group_size: int = 32) -> Sample:
    def encode(weight: torch.Tensor) -> Coded:
        outputs, inputs = weight.shape
        size = inputs if group_size == -1 else group_size
        groups = (torch.randperm(inputs) if desc_act else torch.arange(inputs)).int() // size
        scales = ((torch.rand(outputs, inputs // size) + 0.5) / 2**bits).half().float()
        zeros = torch.full(scales.shape, 2 ** (bits - 1)) if sym else torch.randint(1, 2**bits, scales.shape)
        linear = torch.nn.Linear(inputs, outputs, bias=False)
        linear.weight.data = (torch.randint(2**bits, weight.shape) - zeros[:, groups]) * scales[:, groups]
        layer = _alone("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py").QuantLinear(
            bits, group_size, inputs, outputs, bias=True, weight_dtype=torch.float32
        )
        layer.pack(linear, scales, zeros.float(), groups)
        layer.autogptq_cuda_available = False
        return layer.state_dict() | {"scales": layer.scales.half()}, layer(torch.eye(inputs)).T

    return GPTQConfig(bits, group_size=group_size, sym=sym, desc_act=desc_act).to_dict(), encode


def awq() -> Sample:
    def encode(weight: torch.Tensor) -> Coded:
        outputs, inputs = weight.shape
        words, zeros = (torch.randint(-(2**31), 2**31, (rows, outputs // 8)).int() for rows in (inputs, inputs // 32))
        scales = ((torch.rand(inputs // 32, outputs) + 0.5) / 16).half()
        decoded = _alone("awq", "utils/packing_utils.py").dequantize_gemm(words, zeros, scales.float(), 4, 32)
        return {"qweight": words, "qzeros": zeros, "scales": scales}, decoded.T

    return AwqConfig(group_size=32).to_dict(), encode


def _alone(package: str, file: str) -> Any:
    """One file of a package whose `__init__` needs a GPU, or an older transformers."""
    path = Path(importlib.util.find_spec(package).origin).parent / file
    found = importlib.util.spec_from_file_location(path.stem, path)
    found.loader.exec_module(module := importlib.util.module_from_spec(found))
    return module


def samples() -> dict[str, Sample]:
    packed = partial(compressed_tensors, "pack-quantized", type="int", strategy="group", group_size=32)
    floats = partial(compressed_tensors, type="float", strategy="group", group_size=32, scale_dtype=torch.uint8)
    nvfp4 = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
    return {
        "compressed-int4": packed(num_bits=4),
        "compressed-int4-asymmetric": packed(num_bits=4, symmetric=False),
        "compressed-int4-channel": packed(num_bits=4, strategy="channel", group_size=None),
        "compressed-int4-actorder": in_activation_order(packed(num_bits=4, symmetric=False)),
        "compressed-int8": packed(num_bits=8),
        "compressed-int8-asymmetric": packed(num_bits=8, symmetric=False),
        "compressed-nvfp4": floats("nvfp4-pack-quantized", num_bits=4, **nvfp4),
        "compressed-mxfp4": floats("mxfp4-pack-quantized", num_bits=4),
        "compressed-mxfp8": floats("mxfp8-quantized", num_bits=8),
        "modelopt-nvfp4": modelopt("NVFP4"),
        "modelopt-fp8": modelopt("FP8"),
        "modelopt-fp8-channel": modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        "modelopt-mxfp8": modelopt("MXFP8"),
        "deepseek-v4-mxfp4": deepseek_v4(),
        "gptq-int4": gptq(4, sym=True, desc_act=False),
        "gptq-int4-actorder": gptq(4, sym=False, desc_act=True),
        "gptq-int8-actorder": gptq(8, sym=True, desc_act=True),
        "gptq-int4-channel": gptq(4, sym=False, desc_act=False, group_size=-1),
        "awq-int4": awq(),
    }


def main() -> None:
    torch.manual_seed(0)
    tensors, configs = {"inputs": torch.randn(WIDTH, 2)}, {}
    for name, (settings, encode) in samples().items():
        configs[name] = json.dumps(settings)
        for projection, shape in {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}.items():
            sizes = (0.2 + torch.rand(shape[0], shape[1] // 16)).repeat_interleave(16, 1)
            stored, decoded = encode(0.2 * torch.randn(shape) * sizes)
            stored["product"] = (decoded.double() @ tensors["inputs"][: shape[1]].double()).float()
            tensors |= {f"{name}.{projection}_proj.{key}": value.contiguous() for key, value in stored.items()}
    save_file(tensors, Path(__file__).parents[1] / "tests/checkpoint/makers.safetensors", configs)


if __name__ == "__main__":
    with torch.no_grad():
        main()
