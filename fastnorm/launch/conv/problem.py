"""One convolution of given arrays, and the form of an algorithm that can compute it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, Shape
from fastnorm.arrays.memory import overlaps
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Epilogue, Queue
from fastnorm.executor.signatures.base import Binder, FusedActivation
from fastnorm.executor.signatures.convolution import ConvCall, Windows
from fastnorm.launch.conv.filters import Filters
from fastnorm.launch.conv.geometry import Geometry
from fastnorm.launch.elementwise.machine import run_program
from fastnorm.launch.images import caller_axes

_Packed = TypeVar("_Packed")


@dataclass(slots=True)
class Problem:
    """The arrays are checked, have the kernels' axes, and lie as the kernels can use them."""

    x: Array
    residual: Array | None
    out: Array
    x_is_planar: bool
    out_is_planar: bool
    filters: Filters
    geometry: Geometry
    windows: Windows
    activation: FusedActivation
    epilogue: Epilogue | None
    # The rest only bears on the choice of an algorithm.
    nominal_shape: Shape  # of `out`; with it, one choice serves every shape of a plan
    requested: str  # "auto", "winograd" or "direct"
    precision: str
    in_plan: bool  # it is one of a model's many layers, which share the caches and are prepared once

    @property
    def compute_type(self) -> np.dtype:
        return COMPUTE_TYPES[self.x.dtype]

    @property
    def packs_every_time(self) -> bool:
        """Whether each run has to pack the filters anew."""
        return not (self.filters.is_reused or (self.in_plan and self.filters.is_constant))

    def apart_from_out(self, array: Array) -> Array:
        """Return a copy if writing the result would change the array."""
        return array.copy() if isinstance(array, np.ndarray) and overlaps(self.out, array) else array

    def bias(self, queue: Queue) -> Array:
        return self.apart_from_out(self.filters.dense_bias(queue, self.compute_type))

    def call(self, queue: Queue, packed: Array) -> ConvCall:
        return ConvCall(
            x=self.x,
            filters=packed,
            bias=self.bias(queue),
            residual=self.residual,
            out=self.out,
            x_is_planar=self.x_is_planar,
            out_is_planar=self.out_is_planar,
            windows=self.windows,
            groups=self.geometry.groups,
            activation=self.activation,
            multiply=kernels.products[self.compute_type].product,
        )

    def launch(self, queue: Queue, binder: Binder[ConvCall], packed: Array, fuses: bool = True) -> None:
        """Launch a kernel that takes a ConvCall. Unless it `fuses` the epilogue, that is a second Job."""
        call = self.call(queue, packed)
        if self.epilogue and fuses:
            queue.launch(binder, call, self.epilogue.program, [self.out, *self.epilogue.operands])
        else:
            queue.launch(binder, call)
            self.run_epilogue(queue)

    def run_epilogue(self, queue: Queue) -> None:
        if self.epilogue:
            run_program(queue, self.epilogue.program, [self.out, *self.epilogue.operands])

    def as_matrices(self, x: Array) -> tuple[Array, Array | None, Array, Epilogue | None]:
        """Return x, the residual, the result and the epilogue with their channels as the last axis."""
        residual, epilogue = self.residual, self.epilogue
        if residual is not None:
            residual = caller_axes(residual, True)
        if epilogue:
            epilogue = epilogue._replace(operands=[caller_axes(array, True) for array in epilogue.operands])
        return caller_axes(x, True), residual, caller_axes(self.out, True), epilogue


def always_pays(_: Problem) -> float:
    """The cost of an algorithm that beats the direct sum wherever it applies."""
    return 0


@dataclass(frozen=True, slots=True)
class Algorithm(Generic[_Packed]):
    """A row of the table in `algorithms`."""

    applies: Callable[[Problem], bool]
    # Its time as a share of the plain direct sum's. It is asked only where the algorithm applies.
    cost: Callable[[Problem], float]
    # It returns None if the weights' values do not suit the algorithm.
    pack: Callable[[Queue, Problem], _Packed | None]
    launch: Callable[[Queue, Problem, _Packed], None]

    def attempt(self, queue: Queue, problem: Problem) -> bool:
        """Pack the filters and launch, and return whether the weights allowed that."""
        packed = self.pack(queue, problem)
        if packed is not None:
            self.launch(queue, problem, packed)
        return packed is not None
