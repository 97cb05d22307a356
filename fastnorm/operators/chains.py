"""Elementwise steps that a plan has joined into one program."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastnorm.arrays.region import broadcast_to
from fastnorm.executor.queue import Array, Epilogue, Queue
from fastnorm.launch.elementwise import machine
from fastnorm.launch.elementwise.machine import Term
from fastnorm.operators.base import EVERY_INPUT, Layout, Operator, only_in_plans


@dataclass(frozen=True, eq=False)
class Chain:
    """A chain holds the terms of a program and the dtypes of its operands."""

    terms: Sequence[Term]
    dtypes: Sequence[np.dtype]
    compute: np.dtype

    @property
    def names(self) -> list[str]:
        return [term.name for term in self.terms if term.name != "constant"]

    def leading_with(self, operand: int) -> "Chain":
        """Returns the chain with that operand and the first exchanged."""
        places = {0: operand, operand: 0}
        terms = [
            term._replace(arguments=tuple(places.get(argument, argument) for argument in term.arguments))
            for term in self.terms
        ]
        dtypes = [self.dtypes[places.get(place, place)] for place in range(len(self.dtypes))]
        return Chain(terms, dtypes, self.compute)

    def after(self, first: "Chain") -> "Chain":
        """Takes the result of `first` as the first operand. The further operands of `first` go last."""
        dtypes, own = [*self.dtypes, *first.dtypes[1:]], len(self.dtypes)
        early = [0, *range(own, len(dtypes) + len(first.terms))]
        late = [early[-1], *range(1, own), *range(early[-1] + 1, early[-1] + 1 + len(self.terms))]
        terms = [
            term._replace(arguments=tuple(places[argument] for argument in term.arguments))
            for chain, places in ((first, early), (self, late))
            for term in chain.terms
        ]
        return Chain(terms, dtypes, self.compute)

    def as_epilogue(self, operands: Sequence[Array], result: Array) -> Epilogue:
        program = machine.assemble(self.terms, self.dtypes, self.compute, epilogue=True)
        return Epilogue(program, [broadcast_to(operand, result.shape) for operand in operands])


def _queue_chain(chain: Chain, queue: Queue, *operands: Array, out: Array) -> None:
    machine.run_program(queue, machine.assemble(chain.terms, chain.dtypes, chain.compute), [out, *operands])


# Its options are the chain. It is made with its result, so nothing is inferred.
CHAIN = Operator[Chain](
    "elementwise",
    only_in_plans,
    only_in_plans,
    job=_queue_chain,
    inputs=("*operands",),
    layout=Layout.LARGEST,
    overwrites=EVERY_INPUT,
    strided=True,
)
