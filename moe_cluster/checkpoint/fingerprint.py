"""Tells whether services that hold different layers hold the same model."""

from dataclasses import replace

from moe_cluster.calls import router_fingerprint
from moe_cluster.checkpoint.model import Model, ModelOptions, open_model
from moe_cluster.errors import CheckpointError, ConfigError

_MOST_DENSE_LAYERS = 8  # before a model's first MoE layer


def model_fingerprint(model: Model, options: ModelOptions) -> str:
    """Of the router of the model's first MoE layer, served or not. Empty if there is no file with it."""
    if model.source is None:
        return ""
    first_served = min(model.specs)
    for layer in range(min(first_served, _MOST_DENSE_LAYERS) if options.layers else 0):
        try:
            model = open_model(model.name, replace(options, layers=(layer,), quantize=None))
            break
        except ConfigError:  # It is a dense layer.
            continue
        except CheckpointError:
            return ""
    else:
        layer = first_served
    return router_fingerprint(model.reader(layer).router().weight.T)
