"""The boosts by name: what each one does, and how to make the same change by hand."""

from __future__ import annotations

FUSED, ALIGNED, LINEAR = "fused-optimizer", "aligned-weights", "onednn-linear"
CHANNELS_LAST, FOLD, PREPACKED = "channels-last", "fold-batchnorm", "prepacked-weights"
TIED, GELU, COMPILE, BF16 = "tied-embedding", "fused-gelu", "compile", "bf16"

BOOSTS = {
    FUSED: ("the optimizer updates each weight in one pass", "give the optimizer fused=True"),
    ALIGNED: (
        "weights were copied to addresses that are multiples of 64",
        "for p in model.parameters(): p.data = p.data.clone()",
    ),
    LINEAR: (
        "linear layers go through oneDNN, for the shapes where it won here",
        'torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")',
    ),
    CHANNELS_LAST: (
        "images stay channels-last from layer to layer",
        "model.to(memory_format=torch.channels_last)",
    ),
    FOLD: (
        "batch norm and ReLU run inside the convolution before them",
        "torch.nn.utils.fuse_conv_bn_eval(conv, bn), for each pair",
    ),
    TIED: (
        "an embedding's gradient is added row by row to that of the layer that shares its weight",
        "give that nn.Embedding sparse=True",
    ),
    GELU: (
        "a GELU that is spelt out with tanh runs as one operator",
        'torch.nn.GELU(approximate="tanh")',
    ),
    PREPACKED: (
        "frozen weights are kept in the kernels' own layout",
        "torch.jit.optimize_for_inference(torch.jit.trace(model, example))",
    ),
    COMPILE: ("the model was compiled", "model = torch.compile(model)"),
    BF16: (
        "the model computes in bfloat16",
        'call it within torch.autocast("cpu", torch.bfloat16)',
    ),
}
# These read the live weights and keep float32, so they need no promise from the user.
DEFAULT = (FUSED, ALIGNED, LINEAR, CHANNELS_LAST, FOLD, TIED, GELU)


def chosen(boost: bool, frozen: bool) -> tuple[str, ...]:
    return (*DEFAULT, PREPACKED) if frozen else DEFAULT if boost else ()
