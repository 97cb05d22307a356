"""Winograd's method with its products in int16, under ``precision="fast"``."""

import math

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.launch.conv import winograd_costs
from fastnorm.launch.conv.algorithms import winograd
from fastnorm.launch.conv.algorithms.direct_int16 import allows_int16
from fastnorm.launch.conv.algorithms.winograd import TransformedFilters
from fastnorm.launch.conv.filters import Filters
from fastnorm.launch.conv.problem import Algorithm, Problem
from fastnorm.launch.conv.winograd_guard import guard_gains
from fastnorm.launch.matmul.integer_weights import (
    balance_for,
    balanced,
    int16_cost,
    quantize_panels,
    quantizing_pays,
)
from fastnorm.launch.matmul.packing import for_survey, panels
from fastnorm.launch.matmul.survey import feature_gains

# Tiles of 6 would magnify the rounding of int16 too much.
_TILES = 2, 4


def _applies(problem: Problem) -> bool:
    """Each position is a product of its own, as under a 1x1 window."""
    geometry = problem.geometry
    return (
        allows_int16(problem)
        and geometry.ndim == 4
        and winograd.applies(problem)
        and quantizing_pays(geometry.channels, geometry.outputs, FLOAT32)
    )


def _cost(problem: Problem) -> float:
    """On few channels, float32's larger tiles save more than int16 does."""
    sizes, is_sure = winograd.sizes_of(problem), problem.requested == "winograd"
    pays = is_sure or winograd_costs.int16_pays(sizes, _TILES, int16_cost(sizes.channels, sizes.outputs))
    return winograd.cost(problem) if pays else math.inf


def _transform_and_quantize(weight: np.ndarray, tile: int) -> Array:
    """Each chunk of outputs has a matrix for each position."""
    (outputs, channels), positions, chunk = weight.shape[:2], (tile + 2) ** 2, kernels.products[FLOAT32].chunk
    floats = winograd.transform_filters(NOW, weight, tile, False)
    words = kernels.integers[FLOAT32].column_words(channels)
    packed, whole = panels(NOW, outputs, words * positions, FLOAT32), outputs // chunk * chunk
    if whole:
        quantize_panels(NOW, floats, packed, whole // chunk * positions, chunk, 1, channels)
    if whole < outputs:
        rest = floats[whole * positions * channels :], packed[whole * positions * words :]
        quantize_panels(NOW, *rest, positions, outputs - whole, 1, channels)
    return packed


def _quantized(filters: Filters, tile: int) -> TransformedFilters | None:
    weight = filters.constant(FLOAT32)
    sizes = feature_gains(for_survey(NOW, weight), for_integers=True)
    if sizes is None or (gains := guard_gains(NOW, filters)) is None:
        return None
    balance = balance_for(sizes)
    packed = _transform_and_quantize(balanced(weight, balance), tile)
    return TransformedFilters(
        packed, tile, gains, quantizer=kernels.integers[FLOAT32].quantizer, balance=balance
    )


def _pack(_: Queue, problem: Problem) -> TransformedFilters | None:
    tile = winograd_costs.choose_tile(winograd.sizes_of(problem), _TILES)
    return problem.filters.cached(("winograd int16", tile), lambda: _quantized(problem.filters, tile))


def _launch(queue: Queue, problem: Problem, transformed: TransformedFilters) -> None:
    queue.note("int16")
    winograd.launch(queue, problem, transformed)


WINOGRAD_INT16 = Algorithm(_applies, _cost, _pack, _launch)
