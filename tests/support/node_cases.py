"""Runs ONNX's own node tests. As a script, it prints the table that the docs show."""

import collections
import functools
import re
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import fastnorm.onnx
from fastnorm.onnx.translations.table import TRANSLATIONS

# Here fastnorm gives the answer of PyTorch and ONNX Runtime, which is not the standard's.
LEFT_OUT = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}
# These expect the very numbers that NumPy's global generator drew.
RANDOM = re.compile(r"test_(bernoulli|random|multinomial|training_dropout(?!_zero_ratio))")
# This release numbers Attention's modes the other way round, and lets bytes wrap where they should saturate.
SINCE_CORRECTED = re.compile(r"qk_matmul_(bias|softcap)|qlinearmatmul_.D_int8")


def _counts(name):
    is_outdated = onnx.__version__.startswith("1.21.") and SINCE_CORRECTED.search(name)
    return not (name in LEFT_OUT or RANDOM.match(name) or is_outdated)


@functools.cache
def cases_by_operator():
    found = collections.defaultdict(list)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for case in (case for case in cases if _counts(case.name)):
        operators = [node.op_type for node in case.model.graph.node]
        if len(operators) == 1 and operators[0] in TRANSLATIONS and "expanded" not in case.name:
            found[operators[0]].append(case)
        elif "normalization" in case.name and "expanded" in case.name:
            found["norms taken apart"].append(case)
    return dict(sorted(found.items()))


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def models_and_feeds():
    """For each operator, its cases that take tensors alone."""
    return [
        [
            (
                case.model,
                {
                    declared.name: _array(x)
                    for declared, x in zip(case.model.graph.input, case.data_sets[0][0])
                },
            )
            for case in cases
            if all(declared.type.HasField("tensor_type") for declared in case.model.graph.input)
        ]
        for cases in cases_by_operator().values()
    ]


def refusal(case):
    """Why the case is refused, or None if it passes. A wrong answer is an AssertionError."""
    try:
        model = fastnorm.onnx.load(case.model.SerializeToString())
        runs = [
            (model.run(None, dict(zip(model.input_names, map(_array, inputs)))), outputs)
            for inputs, outputs in case.data_sets
        ]
    except ValueError as error:
        return str(error)
    for results, outputs in runs:
        for result, expected in zip(results, map(_array, outputs), strict=True):
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype), case.name
            if result.dtype.kind in "biu":
                np.testing.assert_array_equal(result, expected, case.name)
            else:
                # ONNX's own runner allows bfloat16 as much.
                rtol = max(case.rtol, 2**-6) if result.dtype.kind == "V" else case.rtol
                # These expect a rounding error of 2e-7 where the answer is 0.
                atol = 1e-6 if case.name.startswith("test_dft_inverse") else case.atol
                np.testing.assert_allclose(
                    result.astype(float), expected.astype(float), rtol, atol, err_msg=case.name
                )
    return None


if __name__ == "__main__":
    print("operator,passed,refused")
    for operator, cases in cases_by_operator().items():
        refused = sum(refusal(case) is not None for case in cases)
        print(f"{operator},{len(cases) - refused},{refused}")
