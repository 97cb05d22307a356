"""Marks the steps that decide a length or an index, over all of a model's stages and bodies.

See fastnorm.graph.passes.deciding.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fastnorm.graph.passes.deciding import Role, deciding_values, role_of_cast
from fastnorm.onnx.reader.contents import Contents, Step
from fastnorm.onnx.translations.standard.shapes import element_type

_FIRST, _SECOND, _LATER = slice(1), slice(1, 2), slice(1, None)
_WITH_LATER_LENGTHS = """AffineGrid CenterCropPad Col2Im Expand Gather GatherElements GatherND Reshape Resize
    ReverseSequence SequenceAt SequenceErase Slice Split SplitToSequence Tile TopK Trilu Upsample"""
# The inputs that are lengths, shapes, counts or indices.
_LENGTHS = {
    **dict.fromkeys(_WITH_LATER_LENGTHS.split(), _LATER),
    **dict.fromkeys(["ConstantOfShape", "Loop", "BlackmanWindow", "HammingWindow", "HannWindow"], _FIRST),
    **dict.fromkeys(["DFT", "Pad", "Scatter", "ScatterElements", "ScatterND"], _SECOND),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], slice(4, 5)),
    "OneHot": slice(2),
    "Range": slice(None),
}
_ORDERINGS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_SELECTIONS = """ArgMax ArgMin Equal Hardmax IsInf IsNaN Multinomial NonMaxSuppression NonZero SequenceLength
    Shape Size"""
_CARRIERS = """Abs Add Clip Concat ConcatFromSequence CumSum Div Expand Flatten Gather GatherElements GatherND
    Identity If Loop Max Min Mod Mul Neg Pad ReduceMax ReduceMin ReduceSum Relu Reshape Scan ScatterElements
    ScatterND Slice Split Squeeze Sub Sum Tile Transpose Unsqueeze Where CastLike"""
_ROLES = {
    **dict.fromkeys([*_SELECTIONS.split(), *_ORDERINGS], Role.SELECTS),
    **dict.fromkeys(_CARRIERS.split(), Role.CARRIES),
    **dict.fromkeys(["Ceil", "Floor", "Round"], Role.ROUNDS),
}


def _bodies(step: Step) -> dict[str, Contents]:
    return {name: one for name, one in step.attributes.items() if isinstance(one, Contents)}


def _all_steps(contents: Contents) -> Iterator[Step]:
    for step in contents.steps:
        yield step
        for body in _bodies(step).values():
            yield from _all_steps(body)


def _role(step: Step, output: int) -> Role:
    if step.operator == "Cast" and (dtype := element_type(step.attributes.get("to", 0))) is not None:
        return role_of_cast(dtype)
    if output and step.operator in ("TopK", "MaxPool", "Unique"):
        return Role.SELECTS
    return _ROLES.get(step.operator, Role.COMPUTES)


def _links(step: Step) -> Iterator[tuple[str, Role, Sequence[str]]]:
    """Give each value that the step defines, with its role and its sources."""
    bodies = _bodies(step).values()
    for place, name in enumerate(step.outputs):
        # A Loop's body gives its condition first.
        at = place + (step.operator == "Loop")
        inner = [one for body in bodies for one in body.outputs[at : at + 1]]
        yield name, _role(step, place), inner or step.inputs[: 1 if step.operator == "CastLike" else None]
    for body in bodies:
        for place, (name, _) in enumerate(body.parameters):
            at = place - (step.operator == "Loop")
            yield name, Role.CARRIES, [*step.inputs[place : place + 1], *body.outputs[max(at, 0) : at + 1]]


def _marked(contents: Contents, deciding: set[str]) -> Contents:
    steps = [
        step._replace(
            attributes=step.attributes
            | {name: _marked(one, deciding) for name, one in _bodies(step).items()},
            decides=not deciding.isdisjoint(step.outputs),
        )
        for step in contents.steps
    ]
    return contents._replace(steps=steps)


def with_deciding_steps(contents: Contents) -> Contents:
    # Two bodies may use one name, which then has the sources of both and the role that stops least.
    roles: dict[str, Role] = {}
    sources: dict[str, list[str]] = defaultdict(list)
    lengths, candidates = [], list(contents.outputs)
    for step in _all_steps(contents):
        lengths += step.inputs[_LENGTHS.get(step.operator, slice(0))]
        candidates += step.inputs if step.operator in _ORDERINGS else ()
        for name, role, inputs in _links(step):
            roles[name] = min(role, roles.get(name, role), key=lambda one: one.value)
            sources[name] += inputs
    roles.pop("", None)
    deciding = deciding_values(
        lambda name: (roles.get(name, Role.SELECTS), sources[name]), lengths, candidates
    )
    return _marked(contents, deciding)
