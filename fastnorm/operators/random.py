"""Random values, which a plan draws anew at every run."""

from fastnorm.executor.queue import Array
from fastnorm.executor.recorder import Recorder
from fastnorm.operators.base import Layout, Operator, like, only_in_plans
from fastnorm.operators.options import DrawOptions


def _draw_job(options: DrawOptions, queue: Recorder, _: Array, out: Array) -> None:
    queue.note("in NumPy")
    queue.call(options.fill, [out], (), ())


# Only plans compute it, so it is never folded. With a `fill` of its own, it is never merged.
DRAW = Operator[DrawOptions](
    "random", only_in_plans, lambda _, x: like(x), job=_draw_job, layout=Layout.C_ORDER
)
