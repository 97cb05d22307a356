"""To be removed once every caller uses fastnorm.jobs.copies."""
from fastnorm._native.system._pool import empty
from fastnorm.arrays.memory import *


def copied(array, dtype, order):
    copy = empty(array.shape, dtype, order)
    copy[...] = array
    return copy


def dense(array, dtype, order):
    return array if lies_in(array, dtype, order) else copied(array, dtype, order)


def deliver(result, out):
    if out is None or out is result:
        return result
    out[...] = result
    return out
