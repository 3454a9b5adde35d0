"""Runs a batch norm inside the convolution before it, with the live weights of both."""

from __future__ import annotations

from collections import Counter

from ..base import Boost
from ..capture.graph import Graph, Node
from .images import ImageNetworks


class FoldBatchnorm(Boost):
    name = "fold-batchnorm"
    effect = "batch norms run inside the convolutions before them"
    by_hand = (
        "for each pair, in eval mode: "
        "conv, bn = torch.nn.utils.fuse_conv_bn_eval(conv, bn), torch.nn.Identity()"
    )
    sites = (ImageNetworks,)

    def pairs(self, graph: Graph) -> dict[int, Node]:
        """The batch norm for the slot of each convolution whose values nothing else reads."""
        computed = {node.result for node in graph.nodes}
        convolutions = {node.result for node in graph.nodes if node.name == "conv2d"}
        readers = Counter(graph.outputs)
        readers.update(slot for node in graph.nodes if node.reads_values for slot in node.inputs)
        return {
            node.inputs[0]: node
            for node in graph.nodes
            if node.name == "batch_norm"
            and node.inputs[0] in convolutions
            and readers[node.inputs[0]] == 1
            and computed.isdisjoint(node.inputs[1:])
        }
