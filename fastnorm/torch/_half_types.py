"""Decides where a result of a half type may stay in float32.

PyTorch rounds each one. Between a layer and the sum, activation or layer that continues it, that would only
lose accuracy and prevent fusion. All that is stored, returned, cast or compared is rounded.
"""

from torch import fx

from fastnorm.torch._captured import is_view, name_of

_LAYERS = set(
    """addmm mm bmm baddbmm convolution native_layer_norm native_group_norm _native_batch_norm_legit
    _native_batch_norm_legit_no_training _scaled_dot_product_flash_attention_for_cpu""".split()
)
_EPILOGUES = set("add mul relu hardtanh leaky_relu silu gelu sigmoid hardswish hardsigmoid".split())
_MOVES = {"getitem", "_unsafe_view", "clone", "constant_pad_nd"}
_MARK = "fastnorm_stays_wide"


def mark_wide_results(graph: fx.Graph) -> None:
    moves = {node for node in graph.nodes if name_of(node) in _MOVES or is_view(node)}
    after_layers: set[fx.Node] = set()
    for node in graph.nodes:
        continues = (node in moves or name_of(node) in _EPILOGUES) and after_layers.intersection(
            node.all_input_nodes
        )
        if continues or name_of(node) in _LAYERS:
            after_layers.add(node)
    for node in reversed(graph.nodes):
        node.meta[_MARK] = node in after_layers and all(
            stays_wide(user) if user in moves else user in after_layers for user in node.users
        )


def stays_wide(node: fx.Node) -> bool:
    return bool(node.meta.get(_MARK))
