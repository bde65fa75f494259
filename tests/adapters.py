"""Adapters that PEFT writes, and its own merge as the oracle."""

import json
import shutil

import peft
import torch
from safetensors.torch import load_file, save_file

STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def train(model, folder, seed=0, **settings):
    """Saves a random adapter of `model`, and returns the model with it merged."""
    torch.manual_seed(seed)
    tuned = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": []} | settings))
    with torch.no_grad():
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter.normal_(0, 0.1)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned.merge_and_unload()


def train_each_expert(base, folder, merged, **settings):
    """As under transformers 4, where each matrix of the checkpoint in `base` was a `Linear` of its own."""
    tree, tensors = torch.nn.Module(), load_file(base / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            *path, leaf, _ = name.split(".")
            parent = tree
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, torch.nn.Module())
                parent = getattr(parent, step)
            parent.add_module(leaf, torch.nn.Linear(*tensor.shape[::-1], bias=False, dtype=tensor.dtype))
    tree.load_state_dict(tensors, strict=False)
    tensors |= train(tree, folder, **settings).state_dict()
    save_file(tensors, shutil.copytree(base, merged) / "model.safetensors", {"format": "pt"})


def edit_adapter(folder, edit=lambda tensors: tensors, **settings):
    weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    save_file({name: tensor.contiguous().clone() for name, tensor in edit(load_file(weights)).items()}, weights)
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
