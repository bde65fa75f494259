"""Runs a quantiser or a merger on a tiny model, in each of its modes, and keeps what it writes of the MoE block.

    python tools/makers_exports.py TOOL

The result is tests/checkpoint/exports/TOOL.safetensors, so the tests need none of the tools. Its metadata hold each
export's JSON files, and the tensors under `float.` are the weights that went in. The tools disagree on the version of
transformers, so give each an environment of its own. The files were made with auto-round 0.16.1, gptqmodel 7.7.0,
llmcompressor 0.15.0, nvidia-modelopt 0.49.0 and mergekit 0.1.5.
"""

import copy
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

SETTINGS_FILES = ("config.json", "hf_quant_config.json", "quantize_config.json")
VOCABULARY = 64
SIZES = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
TEXTS = torch.randint(2, VOCABULARY, (16, 1, 32), generator=torch.Generator().manual_seed(0))

Export = Callable[[Path, Path], object]  # It reads the first folder, and writes the second.


def write_model(folder: Path, model_type: str, size: int, seed: int = 0, **settings: Any) -> Path:
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        model_type, **SIZES, hidden_size=size, intermediate_size=size, initializer_range=0.08, **settings
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
    tokenizer.save_pretrained(folder)
    return folder


def auto_round(format: str, scheme: str, source: Path, target: Path, **options: Any) -> None:
    from auto_round import AutoRound

    options = {"iters": 0, "nsamples": 8, "seqlen": 32, "dataset": list(TEXTS), "device_map": "cpu"} | options
    AutoRound(str(source), scheme=scheme, **options).quantize_and_save(str(target), format)


def gptqmodel(config_class: str, source: Path, target: Path, **options: Any) -> None:
    from gptqmodel import GPTQModel
    from gptqmodel.quantization import config

    settings = getattr(config, config_class)(device="cpu", offload_to_disk=False, **options)
    model = GPTQModel.load(str(source), settings)
    model.quantize([{"input_ids": ids[0].tolist(), "attention_mask": [1] * 32} for ids in TEXTS])
    model.save(str(target))


def llm_compressor(scheme: str, source: Path, target: Path, modifier: str = "QuantizationModifier") -> None:
    import datasets
    from llmcompressor import oneshot
    from llmcompressor.modifiers import quantization

    recipe = getattr(quantization, modifier)(targets="Linear", scheme=scheme, ignore=["lm_head", "re:.*mlp.gate$"])
    texts = datasets.Dataset.from_dict({"input_ids": TEXTS[:, 0].tolist(), "attention_mask": [[1] * 32] * len(TEXTS)})
    oneshot(str(source), dataset=texts, recipe=recipe, num_calibration_samples=len(TEXTS), output_dir=str(target))


def modelopt(recipe: str, source: Path, target: Path) -> None:
    from modelopt.torch import export, quantization

    model = transformers.AutoModelForCausalLM.from_pretrained(source, experts_implementation="eager")
    quantization.quantize(model, copy.deepcopy(getattr(quantization, recipe)), lambda _: model(TEXTS[:, 0]))
    export.export_hf_checkpoint(model, export_dir=target)


def mergekit(architecture: str, dense_type: str, source: Path, target: Path, has_shared: bool = False) -> None:
    from mergekit.moe.config import MoEMergeConfig
    from mergekit.options import MergeOptions
    from mergekit.scripts.moe import build

    folders = [write_model(target.with_name(f"{target.name}-{seed}"), dense_type, 32, seed) for seed in range(4)]
    experts = [{"source_model": str(folder)} for folder in folders]
    recipe = {"base_model": str(folders[0]), "gate_mode": "random", "experts": experts, "architecture": architecture}
    recipe["shared_experts"] = experts[:1] if has_shared else None
    build(MoEMergeConfig.model_validate(recipe), str(target), MergeOptions(random_seed=0), device="cpu")


_GROUPS = {"group_size": 32}
_MIXED = {"layer_config": {"down_proj": {"bits": 8}}, **_GROUPS}
# By tool: the hidden size and width of its model, and its exports.
TOOLS: dict[str, tuple[int, dict[str, Export]]] = {
    "auto-round": (
        64,
        {
            "default": partial(auto_round, "auto_round", "W4A16", **_GROUPS),
            "tuned": partial(auto_round, "auto_round", "W4A16", iters=2, lr=0.01, low_gpu_mem_usage=True, **_GROUPS),
            "asymmetric": partial(auto_round, "auto_round", "W4A16", sym=False, **_GROUPS),
            "asymmetric-mixed": partial(auto_round, "auto_round", "W4A16", sym=False, **_MIXED),
            "mixed": partial(auto_round, "auto_round", "W4A16", **_MIXED),
            "partly-float": partial(auto_round, "auto_round", "W4A16", ignore_layers="down_proj", **_GROUPS),
            "int8": partial(auto_round, "auto_round", "W8A16", **_GROUPS),
            "as-gptqmodel": partial(auto_round, "auto_round:gptqmodel", "W4A16", sym=False, **_GROUPS),
            "as-awq": partial(auto_round, "auto_round:auto_awq", "W4A16", **_GROUPS),
            "mxfp4": partial(auto_round, "auto_round", "MXFP4"),
            "mxfp8": partial(auto_round, "auto_round", "MXFP8"),
            "nvfp4": partial(auto_round, "auto_round", "NVFP4"),
            "fp8": partial(auto_round, "auto_round", "FPW8A16"),
            "fp8-static": partial(auto_round, "auto_round", "FP8_STATIC"),
            "fp8-block": partial(auto_round, "auto_round", "FP8_BLOCK", group_size=(32, 32)),
            "plain-fp8": partial(auto_round, "fp8", "FP8_BLOCK", group_size=(32, 32)),
            "gptq": partial(auto_round, "auto_gptq", "W4A16", **_GROUPS),
            "gptq-mixed": partial(auto_round, "auto_gptq", "W4A16", **_MIXED),
            "awq": partial(auto_round, "auto_awq", "W4A16", **_GROUPS),
            "compressed-int4": partial(auto_round, "llm_compressor", "W4A16", **_GROUPS),
            "compressed-mxfp4": partial(auto_round, "llm_compressor", "MXFP4"),
            "compressed-nvfp4": partial(auto_round, "llm_compressor", "NVFP4"),
            "compressed-fp8": partial(auto_round, "llm_compressor", "FP8_STATIC"),
        },
    ),
    "gptqmodel": (
        64,
        {
            "default": partial(gptqmodel, "GPTQConfig", **_GROUPS),
            "asymmetric": partial(gptqmodel, "GPTQConfig", sym=False, desc_act=True, **_GROUPS),
            "v2": partial(gptqmodel, "GPTQConfig", sym=False, format="gptq_v2", **_GROUPS),
            "mixed": partial(gptqmodel, "GPTQConfig", dynamic={r".*down_proj": {"bits": 8}}, **_GROUPS),
            "rtn": partial(gptqmodel, "RTNConfig", **_GROUPS),
            "awq": partial(gptqmodel, "AWQConfig", sym=False, **_GROUPS),
            "fp8": partial(gptqmodel, "FP8Config"),
            "fp8-block": partial(gptqmodel, "FP8Config", weight_scale_method="block", weight_block_size=[32, 32]),
        },
    ),
    "llm-compressor": (
        128,
        {
            "W4A16-gptq": partial(llm_compressor, "W4A16", modifier="GPTQModifier"),
            **{
                scheme: partial(llm_compressor, scheme)
                for scheme in "W4A16_ASYM W8A8 W4A8 W4AFP8 FP8 FP8_BLOCK NVFP4 MXFP4 MXFP8".split()  # noqa: SIM905
            },
        },
    ),
    "modelopt": (
        128,
        {
            name.lower(): partial(modelopt, f"{name}_CFG")
            for name in (
                *("FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "INT8_WEIGHT_ONLY"),
                *("NVFP4_DEFAULT", "W4A8_NVFP4_FP8", "MXFP4_DEFAULT", "W4A8_MXFP4_FP8", "MXFP8_DEFAULT"),
            )
        },
    ),
    "mergekit": (
        32,
        {
            "mixtral": partial(mergekit, "Mixtral", "llama"),
            "qwen2": partial(mergekit, "Qwen MoE", "qwen2", has_shared=True),
            "qwen3": partial(mergekit, "Qwen3 MoE", "qwen3"),
            "deepseek": partial(mergekit, "DeepSeek MoE", "llama"),
            "deepseek-shared": partial(mergekit, "DeepSeek MoE", "llama", has_shared=True),
        },
    ),
}


def block_tensors(folder: Path, name: str) -> dict[str, torch.Tensor]:
    every = {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}
    return {f"{name}.{key}": tensor.clone() for key, tensor in every.items() if ".mlp." in key or "_moe." in key}


def main(tool: str) -> None:
    size, exports = TOOLS[tool]
    with tempfile.TemporaryDirectory() as scratch:
        experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": size}
        source = write_model(Path(scratch, "float"), "qwen3_moe", size, **experts)
        tensors, files = block_tensors(source, "float"), {}
        for name in exports:
            exports[name](source, Path(scratch, name))
            (folder,) = {config.parent for config in Path(scratch, name).rglob("config.json")}
            tensors |= block_tensors(folder, name)
            texts = {file: (folder / file).read_text() for file in SETTINGS_FILES if (folder / file).exists()}
            files[name] = json.dumps({file: json.loads(text) for file, text in texts.items()}).replace(scratch, "")
    save_file(tensors, Path(__file__).parents[1] / f"tests/checkpoint/exports/{tool}.safetensors", files)


if __name__ == "__main__":
    main(*sys.argv[1:])
