"""Users' own checks of a record: `contract.validators`."""

import dis
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from numbers import Number
from pathlib import Path
from types import CodeType, FrameType, NoneType
from typing import Any, Literal

from tapgate.core.bad_records import Violation
from tapgate.core.errors import ConfigError
from tapgate.core.settings import Mode
from tapgate.processes.user_code import described, import_object, own_copy
from tapgate.schema.values import printable

_FRAMES_AT_EACH_END = 10
_MESSAGE_LENGTH = 1000
_CAUSES = 5


NOTHING: Any = object()

_Return = Literal["nothing", "constant", "call", "value"]


@dataclass(frozen=True)
class Validator:
    name: str
    function: Callable[[dict[str, Any]], Any]
    redact: Callable[[str], str]

    def violation(self, record: dict[str, Any], mode: Mode) -> Violation | None:
        trace = None
        try:
            with redirect_stdout(sys.stderr):  # stdout is for state
                answer = answer_of(self.function, own_copy(record))
            if not _is_false(answer):
                return None
            cause = f"returned {'None' if answer is None else 'False'}"
        except (Exception, SystemExit) as error:
            cause = f"raised {self._said(error)}"
            trace = printable(self.redact(self._trace(error)))
        # It names no value to trim.
        mode = Mode.DISCARD if mode is Mode.TRIM else mode
        return Violation("rules", (), printable(f"{self.name} {cause}"), mode, self.name, trace)

    def _said(self, error: BaseException) -> str:
        return self.redact(described(error))[:_MESSAGE_LENGTH]

    def _trace(self, error: BaseException) -> str:
        """With the exceptions that led to it, the first at the top as Python has them."""
        parts = [_frames(error, skip=2) + self._said(error)]
        for _ in range(_CAUSES):
            earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
            if earlier is None:
                break
            parts.append(_frames(error := earlier) + self._said(earlier))
        return "\n\nThat led to:\n\n".join(reversed(parts))


def import_validators(names: Iterable[str], folder: Path, redact: Callable[[str], str]) -> dict[str, Validator]:
    return {name: Validator(name, _imported(name, folder), redact) for name in names}


def _imported(name: str, folder: Path) -> Callable[[dict[str, Any]], Any]:
    found = import_object("validator", name, folder)
    never_runs = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if not callable(found) or any(test(found) for test in never_runs):
        raise ConfigError(f"The validator {name} is not a plain function. Give one that takes a record, and raises.")
    function: Callable[[dict[str, Any]], Any] = found
    return function


def _is_false(answer: Any) -> bool:
    """Other types are not asked, as a DataFrame has no truth. A comparison of NumPy values gives its own False."""
    if isinstance(answer, NoneType | Number | str | list | tuple | set | dict):
        return not answer
    return answer is getattr(sys.modules.get("numpy"), "False_", False)


def _frames(error: BaseException, skip: int = 0) -> str:
    frames = traceback.extract_tb(error.__traceback__)[skip:]
    left_out = len(frames) - 2 * _FRAMES_AT_EACH_END
    lines = traceback.format_list(frames if left_out <= 0 else frames[:_FRAMES_AT_EACH_END])
    if left_out > 0:
        lines += [f"  [{left_out:,} frames left out]\n", *traceback.format_list(frames[-_FRAMES_AT_EACH_END:])]
    return "".join(["Traceback (most recent call last):\n", *lines])


# Telling a function that returns nothing from one whose answer is None, such as that of a failed `re.match`.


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
