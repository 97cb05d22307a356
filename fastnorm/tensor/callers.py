"""What the user's code is doing with a Tensor, where only its bytecode can tell.

``t[0][1] = 5`` and ``row = t[0]; row[1] = 5`` call the same methods, but only the first is a mistake.
"""

from __future__ import annotations

import dis
import functools
import weakref
from types import CodeType

from fastnorm.tensor._eager import user_frame

# A function's code, and the offset of the instruction that it is running.
Place = tuple[CodeType, int]
# Where the user's code made a view, where that code was called from, and the Tensors that it is a view of.
Origin = tuple[Place, Place | None, tuple[weakref.ref[object], ...]]
# One of these ends any statement that could give a value a name.
_ENDINGS = "STORE_", "POP_TOP", "RETURN_", "YIELD_"
_VALUE_TAKERS = "float", "isnan", "isinf", "isfinite", "isclose"


def _split(place: Place) -> tuple[list[dis.Instruction], list[dis.Instruction]]:
    """Returns the instructions up to and including the running one, and those after it."""
    code, offset = place
    every = [
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.opname not in ("PRECALL", "EXTENDED_ARG")
    ]
    # Python 3.11 makes some calls from the PRECALL before their CALL.
    is_early = code.co_code[offset] == dis.opmap.get("PRECALL")
    count = sum(instruction.offset <= offset for instruction in every) + is_early
    return every[:count], every[count:]


@functools.lru_cache(1024)
def _is_returned(place: Place) -> bool:
    return _split(place)[1][0].opname == "RETURN_VALUE"


@functools.lru_cache(1024)
def _is_lost(made: int, written: Place, has_result: bool) -> bool:
    """Whether one statement makes a view, writes to it, and has no use for it afterwards."""
    before, after = _split(written)
    since = [instruction.opname for instruction in before if instruction.offset > made]
    if not since or any(name.startswith(_ENDINGS) for name in since[:-1]):
        return False
    if since[-1] == "BINARY_OP":
        # After ``t[0] += 1``, Python assigns the view to ``t[0]``.
        return False
    if not has_result:
        return True
    following = after[0]
    is_shown = following.opname == "PRINT_EXPR" or following.argrepr == "INTRINSIC_PRINT"
    is_whole_lambda = following.opname == "RETURN_VALUE" and written[0].co_name == "<lambda>"
    return following.opname == "POP_TOP" or is_shown or is_whole_lambda


def check_write(name: str, origin: Origin) -> None:
    """Refuse a write to a view that has no name, since it was meant for the Tensor that is viewed."""
    # A layer with inplace=True is called for its result.
    frame = user_frame(through_layers=False)
    made, called_from, wholes = origin
    if frame is None or all(whole() is None for whole in wholes):
        return
    if made[0] is not frame.f_code and called_from and _is_returned(made):
        made = called_from
    if made[0] is frame.f_code and _is_lost(made[1], (frame.f_code, frame.f_lasti), name != "assign"):
        raise TypeError(
            f"{name}: this write would be lost, since a slice, transpose or reshape of a Tensor is a value "
            "of its own; write t[0, 1] = 5 for t[0][1] = 5, and t[0] = t[0].relu() for t[0].relu_()"
        )


@functools.lru_cache(1024)
def _wants_value(place: Place) -> bool:
    *earlier, call = _split(place)[0]
    if call.opname == "BINARY_OP":
        return call.argrepr == "%"
    start = call.positions and (call.positions.lineno, call.positions.col_offset)
    return any(
        instruction.opname.startswith("LOAD_")
        and instruction.argval in _VALUE_TAKERS
        and instruction.positions
        and (instruction.positions.lineno, instruction.positions.col_offset) == start
        for instruction in earlier
    )


def wants_value_alone() -> bool:
    """Whether the user wrote ``float(t)``, ``math.isnan(t)`` or ``"%f" % t``, which need no gradient."""
    frame = user_frame()
    return frame is not None and _wants_value((frame.f_code, frame.f_lasti))
