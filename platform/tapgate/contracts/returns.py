"""Telling a function that returns nothing from one whose answer is None, such as that of a failed `re.match`."""

import dis
import inspect
import sys
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, Literal

NOTHING: Any = object()

_Return = Literal["nothing", "constant", "call", "value"]


def answer_of(function: Callable[[Any], Any], argument: Any) -> Any:
    """Call it. Return `NOTHING` where it, or a function whose result it passes on, ends bare or in `return None`."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code and set(_returns(code).values()) <= {"nothing", "constant"}:
        answer = function(argument)
        return NOTHING if answer is None else answer
    ended_bare = False

    def note_return(frame: FrameType, event: str, _: Any) -> None:
        nonlocal ended_bare
        if event == "c_return":
            ended_bare = False
        elif event == "return" and (kind := _returns(frame.f_code).get(frame.f_lasti)) != "call":
            ended_bare = kind == "nothing"

    earlier = sys.getprofile()
    sys.setprofile(note_return)
    try:
        answer = function(argument)
        return NOTHING if answer is None and ended_bare else answer
    finally:
        sys.setprofile(earlier)


@cache
def _returns(code: CodeType) -> dict[int, _Return]:
    """Return what each `return` of the code gives, by its offset."""
    found: dict[int, _Return] = {}
    for before, instruction in pairwise(dis.get_instructions(code)):
        if instruction.opname == "RETURN_CONST":
            found[instruction.offset] = "nothing" if instruction.argval is None else "constant"
        elif instruction.opname == "RETURN_VALUE" and before.opname == "LOAD_CONST" and not instruction.is_jump_target:
            found[instruction.offset] = "nothing" if before.argval is None else "constant"
        elif instruction.opname == "RETURN_VALUE":
            found[instruction.offset] = "call" if before.opname.startswith("CALL") else "value"
    return found
