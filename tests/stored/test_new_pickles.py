"""What is pickled today names public paths only, so that it opens wherever the code moves."""

import pickle
import pickletools
import subprocess
import sys

import pytest
import stored_code
from arrays import assert_same_bits, normal
from layers import LAYERS

import fastnorm as fn

X = normal((1, 4, 3, 3))
PUBLIC = {
    *(
        f"{module.__name__} {name}"
        for module in (fn, fn.nn, fn.nn.utils, fn.optim, fn.onnx)
        for name in module.__all__
    ),
    "fastnorm BatchNormResult",
    "fastnorm.nn KeyReport",
}


def private_names(value):
    # This protocol writes each module and name out, where later ones may refer to an earlier string.
    opcodes = pickletools.genops(pickle.dumps(value, 3))
    named = {argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    return {name for name in named if name.startswith("fastnorm")} - PUBLIC


def used(function, x=X):
    function(x)
    return function


def trained():
    x = fn.Tensor(X, requires_grad=True)
    (x * x).sum().backward()
    return x, x.grad, x * 2


SAMPLES = {
    "names": lambda: [
        getattr(package, name)
        for package in (fn, fn.nn, fn.nn.utils, fn.onnx)
        for name in {*package.__all__} - {"nn", "optim"}
    ],
    "layers": lambda: [
        used(getattr(fn.nn, name)(*arguments, **options), normal(shape))
        for name, arguments, options, shape in LAYERS
    ],
    "networks": lambda: [used(stored_code.Block()), used(stored_code.CompiledBlock())],
    "attention": lambda: fn.nn.MultiheadAttention(4, 2, add_bias_kv=True),
    "tensors": trained,
    "prepared": lambda: used(fn.PreparedConv2d(normal((2, 4, 3, 3)), normal(2), padding="same")),
    "compiled": lambda: [
        used(stored_code.decorated),
        used(stored_code.CompiledBlock().forward),
        fn.compile(exact=True),
        *(used(fn.compile(function)) for function in (stored_code.plain, stored_code.Block(), fn.layer_norm)),
    ],
    "results": lambda: [
        fn.batch_norm_train(X),
        fn.batch_norm_train(fn.Tensor(X)),
        fn.nn.Linear(2, 2).load_state_dict({}, strict=False),
    ],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_only_public_paths_are_named(name):
    sample = SAMPLES[name]()
    assert private_names(sample) == set()
    assert type(pickle.loads(pickle.dumps(sample))) is type(sample)


def test_the_scan_finds_a_private_name():
    assert private_names([fn.Tensor, fn.nn.Module.__base__]) == {"fastnorm.tensor.watch Watched"}


def test_a_compiled_method_pickles_with_its_instance():
    block = stored_code.CompiledBlock()
    assert_same_bits(pickle.loads(pickle.dumps(block.forward))(X), block(X))


def test_an_old_name_is_found_before_fastnorm_is_imported():
    old = b"cfastnorm.ops.batch_norms\nBatchNormResult\n."
    code = f"import pickle; assert pickle.loads({old}) is __import__('fastnorm').BatchNormResult"
    subprocess.run([sys.executable, "-c", code], check=True)
