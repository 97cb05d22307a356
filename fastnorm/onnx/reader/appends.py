"""A sequence that a Loop only appends to, as PyTorch exports a list, becomes an output that it stacks."""

from typing import Any

import numpy as np


def _without(values: Any, place: int) -> list[Any]:
    return [*values[:place], *values[place + 1 :]]


def _append_step(body: Any, state: int) -> Any:
    old, new = body.parameters[2 + state][0], body.outputs[1 + state]
    readers = [step for step in body.steps if old in step.inputs or new in step.inputs]
    if len(readers) != 1 or old in body.outputs or body.outputs.count(new) > 1:
        return None
    (step,) = readers
    appends = step.operator == "SequenceInsert" and not any(step.inputs[2:]) and not step.attributes
    return (
        step if appends and (step.inputs[0], step.outputs) == (old, [new]) and len(step.inputs) > 1 else None
    )


def with_appends_stacked(loop: Any) -> list[Any]:
    """The steps that take the place of a Loop's."""
    body, after = loop.attributes["body"], []
    inputs, outputs = loop.inputs, loop.outputs + [""] * (len(body.outputs) - 1 - len(loop.outputs))
    for state in reversed(range(min(len(body.parameters), len(body.outputs) + 1, len(inputs)) - 2)):
        if step := _append_step(body, state):
            rows = f"{outputs[state]}[rows of {step.outputs[0]}]"
            after.append(
                step._replace(
                    inputs=[inputs[2 + state], rows], outputs=[outputs[state]], attributes={"stacked": 1}
                )
            )
            inputs, outputs = _without(inputs, 2 + state), [*_without(outputs, state), rows]
            body = body._replace(
                parameters=_without(body.parameters, 2 + state),
                steps=[one for one in body.steps if one is not step],
                outputs=[*_without(body.outputs, 1 + state), step.inputs[1]],
                # With no rows, their type does not matter.
                output_types=[*_without(body.output_types, 1 + state), (np.dtype(bool), None)],
            )
    return (
        [loop._replace(inputs=inputs, outputs=outputs, attributes={"body": body}), *after]
        if after
        else [loop]
    )
