"""Every private name of PyTorch's that the backend relies on, so that a new release touches one file.

The names of ATen's operators are not here, even where they begin with an underscore. The layout of a C++
storage is in _storages.py, which checks it at import.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias, TypeVar

import torch
from torch import fx
from torch._decomp import get_decompositions as get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves

# A graph's function takes its inputs one by one, and returns its results.
GraphFunction: TypeAlias = Callable[..., Sequence[torch.Tensor]]
_Value = TypeVar("_Value")

# Dynamo begins each transform that differentiates with a call of one of these functions.
DIFFERENTIATION_STARTS = {
    "_grad_increment_nesting",
    "_jvp_increment_nesting",
    "_enter_dual_level",
    "enter_dual_level",
}
VMAP_START = "_vmap_increment_nesting"
SET_GRAD_ENABLED = torch._C._set_grad_enabled

outside_tracing = _disable_current_modes
is_functorch_active = torch._C._are_functorch_transforms_active


@contextmanager
def on_plain_tensors() -> Iterator[None]:
    """Within this context no mode, transform or subclass sees an operator."""
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        yield


def is_transform_active() -> bool:
    """Whether forward-mode differentiation or a transform of ``torch.func`` is on."""
    return forward_ad._current_level >= 0 or is_functorch_active()


def cpu_multiplies_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


# Graphs


def compile_through_aten(
    module: fx.GraphModule,
    examples: Sequence[object],
    compile_aten: Callable[[fx.GraphModule, Sequence[int]], GraphFunction],
    decompositions: Mapping[object, Callable[..., object]],
) -> GraphFunction:
    """Lower Dynamo's graph to ATen. `compile_aten` gets that graph and the places of its static inputs."""

    def compile_boxed(aten: fx.GraphModule, _: Sequence[object]) -> GraphFunction:
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        return make_boxed_func(compile_aten(aten, static))

    compiler = aot_autograd(
        fw_compiler=compile_boxed, decompositions=decompositions, keep_inference_input_mutations=True
    )
    return compiler(module, examples)


def is_static_input(node: fx.Node) -> bool:
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def mark_static_input(node: fx.Node) -> None:
    node.meta.setdefault("tensor_dict", {}).setdefault("_dynamo_static_input_type", "unguarded")


def parameters_of(node: fx.Node) -> Sequence[torch.Argument]:
    """Return the parameters of the ATen operator that the node calls."""
    return node.target._schema.arguments


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_higher_order(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


# Symbolic numbers

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def hint(value: _Value) -> _Value:
    """Return a number's value in the call that Dynamo traced, or None if it depends on data."""
    return value.node.hint if isinstance(value, _SYMBOLIC) else value


def free_expression(length: torch.SymInt) -> object:
    """Return a key that lengths share if Dynamo knows them to be equal, or None for a fixed length."""
    return None if type(length) is int or not length.node.expr.free_symbols else length.node.expr


# Tensors

# Before 2.13 every address counts as a write, but storages have no marks there that it could lift.
data_address = torch.Tensor.const_data_ptr if torch.__version__ >= (2, 13) else torch.Tensor.data_ptr


def base_of(value: object) -> torch.Tensor | None:
    """Return the tensor that `value` is a view of, if it is one."""
    return getattr(value, "_base", None)


def was_written(tensor: torch.Tensor) -> bool:
    return bool(tensor._version)


def is_lazy_zeros(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def is_functional(tensor: torch.Tensor) -> bool:
    return torch._is_functional_tensor(tensor)


def tensor_references(tensor: torch.Tensor) -> int:
    """Return the count of references to the tensor in C++."""
    return tensor._use_count()


def share_copy_on_write(tensor: torch.Tensor) -> None:
    """Give the tensor's storage PyTorch's own materializer, which the next write removes."""
    torch._lazy_clone(tensor)


# Storages

has_storage = torch._C._has_storage
# This gives the same number as `storage_address`, without making a Python object of the storage.
storage_address_of = torch._C._storage_address


def storage_address(storage: torch.UntypedStorage) -> int:
    """Return the address of its C++ ``StorageImpl``."""
    return storage._cdata


def storage_at(address: int) -> torch.UntypedStorage:
    return torch.UntypedStorage._new_with_weak_ptr(address)


def storage_references(storage: torch.UntypedStorage) -> int:
    """Return the count of references to the storage in C++."""
    return torch._C._storage_Use_Count(storage._cdata)
