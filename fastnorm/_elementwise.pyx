"""Entry points of the elementwise machine, copies, reductions and gathers.

A build computes in float32 or float64, and that for float64 in int64 too. Each reads and writes every
ElementType. They trust their arguments, which fastnorm.launch checks.
"""

from libc.string cimport memcpy

cimport fastnorm._native.elementwise.folds as folds
cimport fastnorm._native.elementwise.instructions as ops
from fastnorm._native.elementwise.copying cimport bind_copy
from fastnorm._native.elementwise.gathering cimport bind_gather
from fastnorm._native.elementwise.instructions cimport CHUNK, Code, Instruction, constants_of
from fastnorm._native.elementwise.lines cimport bind_cumsum, bind_softmax
from fastnorm._native.elementwise.machine cimport bind_program, over_box, over_range
from fastnorm._native.elementwise.reductions cimport bind_reduction
from fastnorm._native.elementwise.summing cimport bind_program_sum
from fastnorm._native.simd.vector cimport IS_DOUBLE, real
from fastnorm._native.runtime.job cimport Call, Job, Program

import numpy as np


cdef void bind_any_program(const Call* call, Job* job) noexcept nogil:
    (<const Code*>call.program).bind(call, job)


run_program = <size_t>bind_any_program
sum_program = <size_t>bind_program_sum
copy = <size_t>bind_copy
reduce = <size_t>bind_reduction
softmax = <size_t>bind_softmax
cumsum = <size_t>bind_cumsum
if IS_DOUBLE:
    gather = <size_t>bind_gather

FOLDS = dict(sum=folds.SUM, variance=folds.VARIANCE, product=folds.PRODUCT, max=folds.MAX,
             argmax=folds.ARGMAX)
NO_SLOT = ops.NO_SLOT
OPERATIONS = dict(
    finish=ops.FINISH, add=ops.ADD, subtract=ops.SUBTRACT, subtract_from=ops.SUBTRACT_FROM,
    multiply=ops.MULTIPLY, divide=ops.DIVIDE, divide_into=ops.DIVIDE_INTO, maximum=ops.MAXIMUM,
    minimum=ops.MINIMUM, at_least=ops.AT_LEAST, at_most=ops.AT_MOST, relu=ops.RELU, square=ops.SQUARE,
    sqrt=ops.SQRT, bitwise_and=ops.AND, bitwise_or=ops.OR, bitwise_xor=ops.XOR,
    less=ops.LESS, less_equal=ops.LESS_EQUAL,
    equal=ops.EQUAL, not_equal=ops.NOT_EQUAL, replace_if_less=ops.REPLACE_IF_LESS,
    keep_if_less=ops.KEEP_IF_LESS, cast=ops.CAST, silu=ops.SILU, gelu=ops.GELU, sigmoid=ops.SIGMOID,
    gelu_tanh=ops.GELU_TANH, rint=ops.RINT, floor=ops.FLOOR, exp=ops.EXP, expm1=ops.EXPM1, log=ops.LOG,
    log1p=ops.LOG1P, tanh=ops.TANH, erf=ops.ERF, expit=ops.EXPIT, sin=ops.SIN, cos=ops.COS, power=ops.POWER,
    int_add=ops.INT_ADD, int_subtract=ops.INT_SUBTRACT, int_multiply=ops.INT_MULTIPLY,
    int_equal=ops.INT_EQUAL, int_less=ops.INT_LESS, int_replace_if_less=ops.INT_REPLACE_IF_LESS,
    int_floor_divide=ops.INT_FLOOR_DIVIDE, int_remainder=ops.INT_REMAINDER, int_fmod=ops.INT_FMOD,
    int_left_shift=ops.INT_LEFT_SHIFT, int_right_shift=ops.INT_RIGHT_SHIFT)


def encode(bytes instructions, bytes constants, int views, int temporaries, bint integers, int reads,
           double cost):
    """`instructions` holds the fields of each Instruction in turn, and `constants` one lane for each."""
    cdef Py_ssize_t count = len(constants) // sizeof(real), lane
    assert <size_t>len(instructions) <= sizeof(Instruction) * ops.MOST_INSTRUCTIONS
    assert views <= ops.MOST_ARRAYS
    assert count <= ops.MOST_CONSTANTS and temporaries <= ops.MOST_TEMPORARIES
    memory = np.zeros(sizeof(Code) + count * CHUNK * sizeof(real) + 128, np.uint8)
    cdef size_t address = memory.ctypes.data
    cdef Code* code = <Code*>(address + -address % 64)
    code.head, code.bind = Program(over_box, over_range, cost, views), bind_program
    code.constants, code.temporaries = count, temporaries
    code.integers, code.reads = integers, reads
    memcpy(code.instructions, <char*>instructions, len(instructions))
    for lane in range(count * CHUNK):
        memcpy(constants_of(code) + lane, <char*>constants + lane // CHUNK * sizeof(real), sizeof(real))
    return memory[-address % 64:]
