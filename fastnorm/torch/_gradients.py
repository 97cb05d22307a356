"""Which calls involve gradients. PyTorch runs those, since autograd needs each of their steps."""

from collections.abc import Callable, Sequence

import torch
from torch import fx
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from fastnorm.torch._captured import examples_of, inputs_of, name_of, results_of
from fastnorm.torch._report import note_fallback

Run = Callable[..., Sequence[object]]
# Dynamo begins each transform that differentiates with one of these.
_TRANSFORMS = {"_grad_increment_nesting", "_jvp_increment_nesting", "_enter_dual_level", "enter_dual_level"}


def _need_gradients(values: object) -> list[torch.Tensor]:
    return [one for one in tree_leaves(values) if isinstance(one, torch.Tensor) and one.requires_grad]


def _records(module: fx.GraphModule) -> bool:
    """Whether a call adds to autograd's graph. A forward method under ``no_grad`` does not."""
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if not (torch.is_grad_enabled() or any(one.args[0] for one in switches)):
        return False
    given = set(map(id, examples_of(inputs_of(module))))
    # An input gains a history by a write. A view of a parameter requires a gradient even under no_grad.
    return bool(_need_gradients(results_of(module))) or any(
        one._version and not one.is_leaf if id(one) in given else one._base is None
        for one in _need_gradients(examples_of(module.graph.nodes))
    )


def _is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def differentiation(module: fx.GraphModule) -> str | None:
    """Why PyTorch must run all of this graph."""
    if not _TRANSFORMS.isdisjoint(map(name_of, module.graph.nodes)):
        return "it differentiates a function"
    return "it records gradients; call it under torch.no_grad()" if _records(module) else None


def unless_transformed(compile_graph: Callable[[], Run], module: fx.GraphModule) -> Run:
    """A plan would drop the tangents of forward-mode differentiation, which ``no_grad`` does not turn off."""
    run = None if torch._C._are_functorch_transforms_active() else compile_graph()

    def call(*arguments: object) -> Sequence[object]:
        if run is not None and not _is_transformed():
            return run(*arguments)
        note_fallback("this call: forward-mode differentiation or a transform of torch.func is on")
        return module.forward(*arguments)

    return call
