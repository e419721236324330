"""Rules for the two custom layers of tf_keras's ConvNeXt models: `--rules examples/convnext_rules.py`."""

import torch

from tensorferry.rules import Attr, Ignore, Input, register


def layer_scale(x, gamma):
    return x * gamma


def stochastic_depth(x, rate, training):
    if not training:
        return x
    is_kept = torch.rand_like(x[:, :1, :1, :1]) >= rate
    return x * is_kept / (1 - rate)


register("LayerScale", layer_scale, Ignore("init_values", "projection_dim"), x=Input(0), gamma=Input("gamma"))
register("StochasticDepth", stochastic_depth, x=Input(0), rate=Attr("drop_path_rate"), training=Attr("training"))
