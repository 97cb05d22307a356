"""Weights in files of their own, stored as people store them."""

import os

import numpy as np
import onnx
import pytest
from arrays import assert_same_bits, each_dtype, normal
from onnx_files import model_of
from systems import needs_links, needs_posix

import fastnorm.onnx

X, WEIGHT = normal((3,)), normal((2, 3))


def save(model, folder):
    folder.mkdir(parents=True)
    options = {"location": "weights", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, **options)
    return folder / "m.onnx", folder / "weights"


@pytest.fixture
def files(tmp_path):
    model = model_of("(float[3] x) => (float[] y)", "y = Add(x, w)", first=X, w=WEIGHT)
    return save(model, tmp_path / "snapshots" / "main")


def move_and_link(path, target):
    target.parent.mkdir(exist_ok=True)
    path.rename(target)
    path.symlink_to(os.path.relpath(target, path.parent))


def check(path):
    assert_same_bits(fastnorm.onnx.load(path)(X), X + WEIGHT)


@needs_links
def test_a_hubs_cache(files, tmp_path):
    for number, path in enumerate(files):
        move_and_link(path, tmp_path / "blobs" / str(number))
    check(files[0])


def test_a_second_hard_link(files, tmp_path):
    os.link(files[1], tmp_path / "backup")
    check(files[0])


@needs_links
def test_links_to_the_model_to_its_folder_and_within_it(files, tmp_path):
    move_and_link(files[1], files[1].parent / "data" / "0")
    (tmp_path / "latest.onnx").symlink_to(files[0])
    (tmp_path / "latest").symlink_to(files[0].parent)
    for path in (files[0], tmp_path / "latest.onnx", tmp_path / "latest" / "m.onnx"):
        check(path)


@needs_links
def test_a_link_out_of_both_folders_is_refused(files, tmp_path):
    move_and_link(files[0], tmp_path / "blobs" / "0")
    move_and_link(files[1], tmp_path / "blobs of others" / "1")
    with pytest.raises(ValueError, match="outside the model's folder"):
        fastnorm.onnx.load(files[0])


@pytest.mark.parametrize("make", [pytest.param("mkfifo", marks=needs_posix), "mkdir"])
def test_only_a_regular_file_is_read(files, make):
    files[1].unlink()
    getattr(os, make)(files[1])
    with pytest.raises(ValueError, match="not a regular file"):
        fastnorm.onnx.load(files[0])


@pytest.mark.parametrize(
    ("key", "value"), [("offset", 10**30), ("offset", -1), ("length", 4), ("length", 10**12)]
)
def test_a_wrong_place_in_the_file(files, key, value):
    model = onnx.load(files[0], load_external_data=False)
    next(entry for entry in model.graph.initializer[1].external_data if entry.key == key).value = str(value)
    files[0].write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="cannot load"):
        fastnorm.onnx.load(files[0])


@each_dtype
def test_the_tensor_of_an_attribute(tmp_path, dtype):
    model = model_of("() => (float[] y, float[] z)", "y = ConstantOfShape(s) z = Constant()", s=[2])
    for node, array in zip(model.graph.node, ([7], WEIGHT)):
        tensor = onnx.numpy_helper.from_array(np.array(array, dtype))
        node.attribute.append(onnx.helper.make_attribute("value", tensor))
    path, weights = save(model, tmp_path / "model")
    assert weights.stat().st_size >= 7 * dtype.itemsize
    for found, expected in zip(fastnorm.onnx.load(path)(), ([7, 7], WEIGHT)):
        assert_same_bits(found, np.array(expected, dtype))


@pytest.mark.parametrize("place", ["inside", "one file", "a file each"])
def test_many_weights_and_one_that_is_read_in_pieces(tmp_path, place):
    weights = {f"w{number}": normal((17_000 if number else 2_200_000,), seed=number) for number in range(40)}
    model = model_of("() => (float y)", f"y = Concat<axis=0>({', '.join(weights)})", **weights)
    options = {"save_as_external_data": place != "inside", "all_tensors_to_one_file": place == "one file"}
    onnx.save(model, tmp_path / "model.onnx", **options)
    assert_same_bits(fastnorm.onnx.load(tmp_path / "model.onnx")(), np.concatenate(list(weights.values())))


def test_a_file_that_shrinks_while_it_is_read(tmp_path, monkeypatch):
    onnx.save(model_of("() => (float y)", "y = Neg(w)", w=normal((300_000,))), tmp_path / "model.onnx")
    monkeypatch.setattr("fastnorm.onnx.reader.weights.read_at", lambda *_: 0)
    with pytest.raises(ValueError, match="the data of 'w' is truncated"):
        fastnorm.onnx.load(tmp_path / "model.onnx")


def test_an_unknown_group_in_a_large_file_is_skipped():
    weight = normal((1 << 17, 3))
    model = model_of("(float[3] x) => (float[] y)", "y = Add(x, w)", w=weight)
    # Field 100 is a group. It holds another, and fields with the numbers of a graph, a weight and its data.
    group = b"\xa3\x06" + b"\x0b\x08\x01\x0c" + b"\x3a\x01\xff\x2a\x01\xff\x4a\x01\xff" + b"\xa4\x06"
    for message in (model, model.graph, model.graph.initializer[0]):
        message.MergeFromString(group)
    assert_same_bits(fastnorm.onnx.load(model.SerializeToString())(X), X + weight)
