"""The elementwise machine: a chain of terms becomes a program, run as a Job or as the epilogue of one."""

from collections.abc import Hashable, Sequence
from weakref import WeakValueDictionary

import numpy as np

from fastnorm._native.runtime._launch import MOST_VIEWS
from fastnorm.arrays.arguments import FLOAT32, FLOAT64
from fastnorm.arrays.lengths import key_of
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.executor.signatures.elementwise import ProgramCall
from fastnorm.launch.elementwise.lowering import Lowering, MachineValue
from fastnorm.launch.elementwise.terms import BOOL, INT64, Term, compute_type
from fastnorm.runtime import isa

__all__ = ["MOST_OPERANDS", "MOST_TERMS", "Term", "assemble", "compute_type", "run_program"]

MOST_TERMS = 32
# The result is a view too, and 9 are left to the kernel whose epilogue this is.
MOST_OPERANDS = MOST_VIEWS - 9 - 1

# The same operation with its first and last arguments exchanged.
_MIRRORS = {"subtract": "subtract_from", "divide": "divide_into", "replace_if_less": "keep_if_less"}
_COMMUTATIVE = "add multiply bitwise_and bitwise_or bitwise_xor equal not_equal int_add int_multiply"
_MIRRORS |= {name: name for name in _COMMUTATIVE.split()}
# A cost counts simple passes over memory.
_COSTS = dict.fromkeys("silu gelu sigmoid gelu_tanh exp expm1 log log1p tanh erf expit sin cos".split(), 5.0)
_COSTS |= dict.fromkeys("power int_floor_divide int_remainder int_fmod".split(), 10.0)
_CHEAP = 0.2
_PROGRAM_CALL = ProgramCall()
# A model's layers repeat the same few programs.
_programs: WeakValueDictionary[Hashable, np.ndarray] = WeakValueDictionary()


def _schedule(value: MachineValue, steps: dict[MachineValue, tuple[str, tuple[MachineValue, ...]]]) -> None:
    """Order the operations so that most find an argument in the accumulator."""
    if value.arguments and value not in steps:
        operation, arguments = value.operation, value.arguments
        for argument in (*arguments[1:], arguments[0]):
            _schedule(argument, steps)
        if operation in _MIRRORS and next(reversed(steps), None) is arguments[-1]:
            operation, arguments = _MIRRORS[operation], (arguments[-1], *arguments[1:-1], arguments[0])
        steps[value] = operation, arguments


def assemble(
    terms: Sequence[Term], operand_dtypes: Sequence[np.dtype], compute: np.dtype, *, epilogue: bool = False
) -> np.ndarray:
    """The result must have the last term's dtype. In an `epilogue`, operand 0 is the result itself.

    A program holds addresses, so it is good in this process only.
    """
    key = isa.current(), key_of((terms, operand_dtypes, compute, epilogue))
    if (program := _programs.get(key)) is None:
        program = _programs[key] = _assembled(terms, operand_dtypes, compute, epilogue)
    return program


def _assembled(
    terms: Sequence[Term], operand_dtypes: Sequence[np.dtype], compute: np.dtype, epilogue: bool
) -> np.ndarray:
    compute = FLOAT32 if compute == BOOL else np.dtype(compute)
    module = kernels.elementwise[FLOAT32 if compute == FLOAT32 else FLOAT64]
    views = len(operand_dtypes) + (not epilogue)
    steps: dict[MachineValue, tuple[str, tuple[MachineValue, ...]]] = {}
    _schedule(
        MachineValue("finish", (Lowering(compute).result(terms, operand_dtypes, int(not epilogue)),)), steps
    )

    last_read: dict[MachineValue, int] = {}
    previous = [None, *steps]
    for at, (_, arguments) in enumerate(steps.values()):
        last_read |= dict.fromkeys(arguments[arguments[0] is previous[at] :], at)
    constants = [value for value in last_read if value.lane]
    slots = {value: value.number for value in last_read if value.operation == "view"}
    reads = sum(1 << slot for slot in slots.values())
    slots |= {value: views + number for number, value in enumerate(constants)}

    code = bytearray()
    temporaries: list[int] = []  # the step at which each is last read
    for at, (value, (operation, (first, *others))) in enumerate(steps.items()):
        if value in last_read:
            free = next((slot for slot, until in enumerate(temporaries) if until <= at), len(temporaries))
            temporaries[free : free + 1] = [last_read[value]]
            slots[value] = views + len(constants) + free
        fields = (
            [0, value.number, 0]
            if operation == "cast"
            else [*(slots[argument] for argument in others), 0, 0, 0][:3]
        )
        load = module.NO_SLOT if first is previous[at] else slots[first]
        code += bytes([module.OPERATIONS[operation], load, slots.get(value, module.NO_SLOT), *fields])
    cost = sum(_COSTS.get(operation, _CHEAP) for operation, _ in steps.values()) + _CHEAP * views
    lanes = b"".join(value.lane for value in constants)
    return module.encode(bytes(code), lanes, views, len(temporaries), compute == INT64, reads, cost)


def run_program(queue: Queue, program: np.ndarray, arrays: Sequence[Array]) -> None:
    """`arrays` are the result, which is not empty, and the operands, which broadcast to it.

    The result may be the very same array as an operand. An epilogue's operand 0 is not given again.
    """
    # A program brings its own binder, and so any build can start it.
    queue.launch(kernels.elementwise[FLOAT32].run_program, _PROGRAM_CALL, program, arrays)
