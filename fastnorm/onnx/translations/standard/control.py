"""If, as a step with two bodies where it can be one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.lengths import same
from fastnorm.graph.trace import Trace, Tracer, apply_with_bodies
from fastnorm.onnx.translations.table import Context, Inline, require, translates, widened
from fastnorm.operators.control import IF
from fastnorm.operators.options import IfOptions

# What tracing a body raises if it needs elements, or does not fit these inputs.
NOT_A_STEP = ValueError, TypeError, MemoryError
Branch = Callable[[Trace], list[Tracer]]


def have_one_shape(a: Any, b: Any) -> bool:
    return len(a.shape) == len(b.shape) and all(map(same, a.shape, b.shape))


def are_copied_by_kernel(values: Sequence[Any]) -> bool:
    """Also once they are stacked."""
    return all(len(one.shape) < MOST_AXES for one in values)


def if_step(context: Context, condition: Tracer, branches: Sequence[Branch]) -> tuple[Tracer, ...]:
    """The results of the first branch if the condition holds, and otherwise of the second."""
    dtypes = []

    def body_of(branch: Branch) -> Any:
        def results(trace: Any) -> list[Any]:
            outputs = branch(trace)
            dtypes.append([one.dtype for one in outputs])
            return list(map(widened, outputs))

        return context.trace.body(results)

    (first, first_reads), (second, second_reads) = map(body_of, branches)
    require(dtypes[0] == dtypes[1], "the branches' types differ")
    require(all(map(have_one_shape, first.outputs, second.outputs)), "their shapes differ")
    require(are_copied_by_kernel(first.outputs), "a result has too many axes")
    inputs = condition.astype(bool, copy=False).reshape(()), *first_reads, *second_reads
    made = apply_with_bodies(IF, inputs, IfOptions(len(first_reads)), (first, second))
    return tuple(one.astype(dtype, copy=False) for one, dtype in zip(made, dtypes[0]))


@translates("If", keeps_type=False)
def _if(context: Context, condition: Any, *_: Any, then_branch: Any, else_branch: Any) -> Any:
    if not context.trace.knows(condition.value):
        try:
            return if_step(
                context, condition, [partial(context.translate, one) for one in (then_branch, else_branch)]
            )
        except NOT_A_STEP:
            # The branch that is not taken may not fit these inputs. The plan then ends at the condition.
            pass
    return Inline(then_branch if condition.item() else else_branch)
