"""What each release pickled opens, and does what it did then. store.py made the samples."""

import gzip
import pickle
import pkgutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import stored_code
from arrays import assert_same_bits, normal

import fastnorm as fn

FOLDERS = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(autouse=True)
def _restore_shared_dtypes():
    """Unpickling gives a shared dtype the flags of the ml_dtypes that stored it, which breaks `finfo`."""
    dtypes = map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.uint4))
    states = [(dtype, dtype.__reduce__()[2]) for dtype in dtypes]
    yield
    for dtype, state in states:
        dtype.__setstate__(state)


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def stored(request):
    def sample(name):
        return pickle.loads(gzip.decompress((request.param / f"{name}.pickle.gz").read_bytes()))

    return sample


def only_in(folders):
    return pytest.mark.parametrize("stored", folders, indirect=True, ids=[folder.name for folder in folders])


# 0.1.0 had no sessions, optimizers or losses.
since_second_release = only_in(FOLDERS[1:])
# 0.2.0 stored no attention layers, no rounding to bytes and no sessions of files.
since_third_release = only_in(FOLDERS[2:])


def assert_as_before(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_as_before(*pair)
        return
    found, expected = (
        result.numpy() if isinstance(result, fn.Tensor) else result for result in (found, expected)
    )
    tolerance = 2e-3 if expected.dtype == np.float16 else 1e-4
    np.testing.assert_allclose(found, expected, tolerance, tolerance, strict=True)


def reopened(calls):
    """Each callable as stored before its first call and after it, and each of those pickled again."""
    for unused, arguments, expected, used in calls:
        for function in map(pickle.loads, (unused, used)):
            yield function, arguments, expected
            yield pickle.loads(pickle.dumps(function)), arguments, expected


def assert_as_before_but_for_rounding(found, expected):
    """Whether and how a layer rounds its inputs to bytes depends on the CPU."""
    np.testing.assert_allclose(found, expected, 0, 0.02 * abs(expected).max(), strict=True)


def precision_of(function):
    """No public attribute tells it, and a layer this small computes the same in every precision."""
    if hasattr(function, "__setstate__"):
        return function.__getstate__()["precision"]
    return function._precision


@pytest.mark.parametrize("name", ["layers", "networks", "prepared", "models", "compiled"])
def test_a_callable_gives_its_result_and_pickles_again(stored, name):
    for function, arguments, expected in reopened(stored(name)):
        assert_as_before(function(*arguments), expected)


def test_layers_still_train_and_compile(stored):
    for _, (x,), expected, used in stored("layers"):
        layer = pickle.loads(used)
        assert_as_before(fn.compile(layer)(x), expected)
        layer.train()(fn.Tensor(x, requires_grad=True)).sum().backward()
        assert all(parameter.grad.shape == parameter.shape for parameter in layer.parameters()), layer
        assert layer.load_state_dict(layer.state_dict()) == ([], [])


def test_a_shared_layer_stays_shared(stored):
    block = pickle.loads(stored("networks")[0][0])
    assert block.tied is block.layers[0]


def test_a_model_keeps_its_names_and_limit_and_takes_other_inputs(stored):
    first, second, network, lstm, reshape = (pickle.loads(used) for *_, used in stored("models")[:5])
    assert (lstm.input_names, lstm.output_names) == (("x",), ("y", "h"))
    assert lstm.run(["y"], {"x": normal((7, 1, 3))})[0].shape == (7, 2, 1, 2)
    assert reshape(normal(8), np.array([2, 4])).shape == (2, 4)
    assert_same_bits(second(normal(3), np.array(True)), 2 * normal(3))
    assert_same_bits(first(normal(3), np.array(False)), 2 * normal(3))
    with pytest.raises(MemoryError):
        network(np.zeros((1, 4, 1500, 1500), np.float32))


def test_exact_stays_exact(stored):
    (compiled, decorator), x = stored("exact"), normal((50, 300))
    for function in (compiled, decorator(stored_code.plain)):
        assert_same_bits(function(x), stored_code.plain(x))


def test_tensors(stored):
    for tensor, array, requires_grad in stored("tensors"):
        assert type(tensor) is fn.Tensor and tensor.requires_grad == requires_grad
        assert_same_bits(tensor.numpy(), array)
        with fn.no_grad():
            tensor[...] = 1
        assert tensor.numpy().all()


def test_named_results(stored):
    x, of_array, of_tensor, report = stored("results")
    for result, now in ((of_array, fn.batch_norm_train(x)), (of_tensor, fn.batch_norm_train(fn.Tensor(x)))):
        assert result._fields == ("output", "mean", "var")
        assert_as_before(result, now)
    assert (report.missing_keys, report.unexpected_keys) == (["weight"], ["extra"])


def test_a_state_dict(stored):
    state, x, expected = stored("state")
    network = fn.nn.Sequential(fn.nn.BatchNorm2d(4), fn.nn.ReLU(), fn.nn.Linear(3, 2)).eval()
    assert network.load_state_dict(state) == ([], [])
    assert_as_before(network(x), expected)


def test_public_functions_and_classes(stored):
    for name, named in stored("names").items():
        assert named is pkgutil.resolve_name(name)


@since_second_release
def test_losses(stored):
    test_a_callable_gives_its_result_and_pickles_again(stored, "losses")


@since_second_release
def test_a_session_and_its_options(stored):
    source, options, session = stored("session")
    for runner in (session, fn.onnx.InferenceSession(source, options)):
        assert_same_bits(runner(np.ones((3, 3), np.float32)), np.float32([[1, 2, 3]] * 3))
        assert runner.get_inputs()[0].shape == [3, 3]
        assert runner.get_modelmeta().custom_metadata_map == {"labels": "cat dog"}
        assert runner.get_session_options().intra_op_num_threads == 1
    assert options.get_session_config_entry("session.use_env_allocators") == "1"


@since_second_release
def test_training_goes_on_from_a_pickle_or_from_state_dicts(stored):
    for kind, whole, states, expected in stored("trainings"):
        network = fn.nn.Sequential(fn.nn.Embedding(3, 4), fn.nn.Linear(4, 2))
        fresh = network, getattr(fn.optim, kind)(network.parameters(), lr=5.0)
        for part, state in zip(fresh, pickle.loads(states), strict=True):
            part.load_state_dict(state)
        for network, optimizer in (pickle.loads(whole), fresh):
            optimizer.zero_grad()
            fn.cross_entropy(network(fn.Tensor(np.array([0, 2, 1]))), [1, 0, 1]).backward()
            optimizer.step()
            assert_as_before(tuple(network.state_dict().values()), tuple(expected.values()))


@since_third_release
def test_attention_gives_its_result_and_still_trains(stored):
    test_a_callable_gives_its_result_and_pickles_again(stored, "attentions")
    for _, (query, *others), _, used in stored("attentions"):
        layer = pickle.loads(used)
        layer.train()(fn.Tensor(query, requires_grad=True), *others)[0].sum().backward()
        assert all(parameter.grad.shape == parameter.shape for parameter in layer.parameters())
        assert layer.load_state_dict(layer.state_dict()) == ([], [])


@since_third_release
def test_int8_stays_int8(stored):
    for function, arguments, expected in reopened(stored("int8")):
        assert precision_of(function) == "int8"
        assert_as_before_but_for_rounding(function(*arguments), expected)


@since_third_release
def test_a_model_keeps_its_accuracy_level(stored):
    for model, arguments, expected in reopened(stored("rounding_models")):
        (node,) = model.__getstate__()["contents"]["steps"]
        assert node["attributes"]["accuracy_level"] == 4
        assert_as_before_but_for_rounding(model(*arguments), expected)


@since_third_release
def test_a_session_needs_its_files_no_longer(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls, *_ = stored("file_sessions")
    for session, arguments, expected in reopened(calls):
        assert_same_bits(session(*arguments), expected)
    assert [pickle.loads(used)._model_path for *_, used in calls] == ["whole.onnx", "split.onnx", None]


@since_third_release
def test_options_still_name_the_folder_of_external_weights(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (*_, (_, arguments, expected, _)), source, options, weights = stored("file_sessions")
    Path("weights").write_bytes(weights)
    assert_same_bits(fn.onnx.InferenceSession(source, options)(*arguments), expected)
