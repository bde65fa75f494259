"""Reads the MoE layers of a safetensors checkpoint. No code from a model's repository is ever run."""

from moe_cluster.checkpoint.config import Config
from moe_cluster.checkpoint.family import Family, Names, register_family
from moe_cluster.checkpoint.model import Model, ModelOptions, open_model

__all__ = ["Config", "Family", "Model", "ModelOptions", "Names", "open_model", "register_family"]
