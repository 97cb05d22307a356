"""If becomes a step with two bodies where it can. Otherwise the branch that is taken is inlined."""

from collections.abc import Callable, Sequence
from functools import partial

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.lengths import same
from fastnorm.graph.ir import Graph, Value
from fastnorm.graph.trace import Trace, Tracer, apply_with_bodies
from fastnorm.graph.translating import as_traced, as_tracer, require
from fastnorm.onnx.ir import OnnxGraph
from fastnorm.onnx.translations.table import Context, Inline, translates, widened
from fastnorm.operators.base import Traced
from fastnorm.operators.control import IF
from fastnorm.operators.options import IfOptions

# Tracing a body raises one of these if it needs elements, or does not fit these inputs.
NOT_A_STEP = ValueError, TypeError, MemoryError
Branch = Callable[[Trace], Sequence[Traced]]


def have_same_shape(a: Traced | Value, b: Traced | Value) -> bool:
    return len(a.shape) == len(b.shape) and all(map(same, a.shape, b.shape))


def are_copied_by_kernel(values: Sequence[Traced | Value]) -> bool:
    """Return whether the copy kernel takes these values, even with one more axis from stacking."""
    return all(len(value.shape) < MOST_AXES for value in values)


def subgraph_outputs(
    context: Context, subgraph: OnnxGraph, trace: Trace, *parameters: Traced
) -> list[Traced]:
    return list(map(as_traced, context.translate(subgraph, trace, *parameters)))


def if_step(context: Context, condition: Traced, branches: Sequence[Branch]) -> tuple[Traced, ...]:
    """Return the results of the first branch if the condition holds, and otherwise those of the second."""
    dtypes = []

    def body_of(branch: Branch) -> tuple[Graph, list[Tracer]]:
        def results(trace: Trace) -> list[Traced]:
            outputs = branch(trace)
            dtypes.append([output.dtype for output in outputs])
            return list(map(widened, outputs))

        return context.trace.body(results)

    (first, first_reads), (second, second_reads) = map(body_of, branches)
    require(dtypes[0] == dtypes[1], "the branches' types differ")
    require(all(map(have_same_shape, first.outputs, second.outputs)), "their shapes differ")
    require(are_copied_by_kernel(first.outputs), "a result has too many axes")
    inputs = condition.astype(bool, copy=False).reshape(()), *first_reads, *second_reads
    made = apply_with_bodies(IF, inputs, IfOptions(len(first_reads)), (first, second))
    return tuple(as_traced(result).astype(dtype, copy=False) for result, dtype in zip(made, dtypes[0]))


@translates("If", keeps_type=False)
def _if(
    context: Context, condition: Traced, *_: Traced, then_branch: OnnxGraph, else_branch: OnnxGraph
) -> tuple[Traced, ...] | Inline:
    if not context.trace.knows(as_tracer(condition).value):
        try:
            branches = [partial(subgraph_outputs, context, branch) for branch in (then_branch, else_branch)]
            return if_step(context, condition, branches)
        except NOT_A_STEP:
            # The branch that is not taken may not fit these inputs. The plan then ends at the condition.
            pass
    return Inline(then_branch if condition.item() else else_branch)
