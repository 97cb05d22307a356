"""Which calls involve gradients. PyTorch runs those, since autograd needs each of their steps."""

from collections.abc import Callable, Sequence

import torch
from torch import fx

from fastnorm.torch import _compat
from fastnorm.torch._captured import examples_of, inputs_of, name_of, results_of
from fastnorm.torch._compat import GraphFunction
from fastnorm.torch._report import note_fallback
from fastnorm.torch._tensors import Example, tensors_in


def _needing_gradients(examples: list[Example]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(examples) if tensor.requires_grad]


def _records(module: fx.GraphModule) -> bool:
    """Whether a call adds to autograd's graph. A forward method under ``no_grad`` does not."""
    switches = module.graph.find_nodes(op="call_function", target=_compat.SET_GRAD_ENABLED)
    if not (torch.is_grad_enabled() or any(switch.args[0] for switch in switches)):
        return False
    inputs = set(map(id, examples_of(inputs_of(module))))

    def has_history(tensor: torch.Tensor) -> bool:
        """An input gains one by a write. A view of a parameter requires a gradient even under no_grad."""
        if id(tensor) in inputs:
            return _compat.was_written(tensor) and not tensor.is_leaf
        return _compat.base_of(tensor) is None

    return bool(_needing_gradients(results_of(module))) or any(
        map(has_history, _needing_gradients(examples_of(module.graph.nodes)))
    )


def differentiation(module: fx.GraphModule) -> str | None:
    """Return the reason why PyTorch must run all of this graph, if gradients give one."""
    if not _compat.DIFFERENTIATION_STARTS.isdisjoint(map(name_of, module.graph.nodes)):
        return "it differentiates a function"
    return "it records gradients; call it under torch.no_grad()" if _records(module) else None


def unless_transformed(compile_graph: Callable[[], GraphFunction], module: fx.GraphModule) -> GraphFunction:
    """A plan would drop the tangents of forward-mode differentiation, which ``no_grad`` does not turn off."""
    run = None if _compat.is_functorch_active() else compile_graph()

    def call(*arguments: object) -> Sequence[torch.Tensor]:
        if run is not None and not _compat.is_transform_active():
            return run(*arguments)
        note_fallback("this call: forward-mode differentiation or a transform of torch.func is on")
        return module.forward(*arguments)

    return call
