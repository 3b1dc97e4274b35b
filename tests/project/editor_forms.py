"""The JSON Schema of what the settings' own validators read, where a type annotation does not tell."""

from typing import get_args

from tapgate.model.settings import Mode, Replication
from tapgate.model.transforms import METADATA
from tapgate.project import transform_options
from tapgate.project.options import _DLT_MODES
from tapgate.schema.types import _NAMED_TYPES, _OTHER_SPELLINGS


def either(*schemas):
    return {"anyOf": list(schemas)}


def _text(pattern):
    return {"type": "string", "pattern": f"^({pattern})$"}


def _in_any_case(words, after=""):
    """A pattern for editors takes no flags."""
    letters = {"-": "[-_]"} | {letter: f"[{letter.upper()}{letter}]" for letter in "abcdefghijklmnopqrstuvwxyz"}
    return f"({'|'.join(''.join(letters.get(each, each) for each in word.lower()) for word in words)}){after}"


def _offered(words, *others):
    """Editors complete the `enum`; the pattern lets other spellings pass."""
    return either({"enum": list(words)}, _text("|".join([_in_any_case(words), *others])))


TEXT = {"type": ["string", "number"], "minLength": 1}
NAME = {"pattern": "^[A-Za-z][A-Za-z0-9_]*$"}
MODE = {"enum": [*(mode.value for mode in Mode), *_DLT_MODES]}

_NONE = {"enum": ["none", None]}
_TIME = _text("[0-9]{1,6} ?[smhd]")
_OBJECT = _text(r"[^\s:]+:[^\s:]+")
_INTERVAL = either({"enum": ["never"]}, _TIME)
_SIZED = _in_any_case(["decimal", "numeric"], r" *\( *[0-9]+ *(, *[0-9]+ *)?\)")
_UNCOUNTED = [word for word in transform_options._SPELLINGS if not word.endswith("-n")]

# By key, as in the reference: all that it takes.
FORMS = {
    "contract.tables": MODE,
    "contract.columns": MODE,
    "contract.types": MODE,
    "contract.rules": MODE,
    "contract.max_bad": either(_NONE, {"type": "integer", "minimum": 0}, _text(r"[0-9]+|[0-9]*\.?[0-9]+ ?%")),
    "contract.validators": either(_NONE, _OBJECT, {"type": "array", "items": _OBJECT}),
    "columns.*": _offered(_NAMED_TYPES, _in_any_case(_OTHER_SPELLINGS), _SIZED),
    "partition_by": {"type": ["string", "null"], "minLength": 1},
    "replication": _offered(get_args(Replication)),
    "lookback": either({"type": "integer", "minimum": 1}, _TIME),
    "freshness": either({"enum": ["none"]}, _TIME),
    "discover_every": _INTERVAL,
    "transforms.*.type": _offered(_UNCOUNTED, _in_any_case(transform_options._COUNTED, "[-_][1-9][0-9]*")),
    "transforms.*.from": either({"enum": list(METADATA)}, _text(r"header\..+")),
    "transforms.*.key": either(TEXT, {"enum": [False, None]}),
    "transforms.*.value": {},
    "transforms.*.when.*.equals": {},
    "config.*": {},
    "files.*.schema": {"type": ["object", "string", "null"]},
    "kafka.brokers": either(TEXT, {"type": "array", "items": TEXT, "minItems": 1}),
    "kafka.client.*": {"type": ["string", "number", "boolean"]},
    "kafka.max_lag.age": _INTERVAL,
}

# By key: what it takes besides its annotation, given the schema of that.
SHORT_FORMS = {
    "contract": lambda full: either(MODE, full),
    "route": lambda full: either({"enum": ["none"]}, full["items"], full),
    "kafka.registry": lambda full: either({"type": "string", "minLength": 1}, full),
}
