"""Values as YAML for people to edit, spelt so that any YAML reader gets the same values back."""

import re
from collections.abc import Iterator
from typing import Any

from tapgate.schema.values import Number

_WIDTH = 120
_LONGEST_KEY = 1000  # YAML takes a longer one only after `?`
_PLAIN = re.compile(r"(?:[^\W\d]|\$)(?:[\w $./()+-]*[\w$./)+-])?")
_WORDS = {"null", "true", "false", "yes", "no", "on", "off", "y", "n"}
_ESCAPES = {"\n": "\\n", "\t": "\\t", '"': '\\"', "\\": "\\\\"}
_ALWAYS_BLOCK = ("tables", "properties")  # one line for each, so that a review shows which one changed


def yaml_text(mapping: dict[str, Any]) -> str:
    return "".join(f"{line}\n" for line in _block(mapping, ""))


def _block(value: dict[str, Any] | list[Any], indent: str) -> Iterator[str]:
    entries = value.items() if isinstance(value, dict) else [(None, item) for item in value]
    for key, item in entries:
        start = f"{indent}-" if key is None else f"{indent}{_text(key)}:"
        if len(start) > _LONGEST_KEY:
            yield f"{indent}? {_text(str(key))}"
            start = f"{indent}:"
        line = f"{start} {_flow(item)}"
        nests = bool(item) and isinstance(item, dict | list)
        if not nests or (len(line) <= _WIDTH and not _needs_block({key: item})):
            yield line
        elif key is None and isinstance(item, dict):
            first, *rest = _block(item, f"{indent}  ")
            yield from (f"{start} {first.lstrip()}", *rest)
        else:
            yield from (start, *_block(item, f"{indent}  "))


def _needs_block(value: Any) -> bool:
    if isinstance(value, dict):
        return any((key in _ALWAYS_BLOCK and isinstance(v, dict) and v) or _needs_block(v) for key, v in value.items())
    return isinstance(value, list) and any(map(_needs_block, value))


def _flow(value: Any) -> str:
    match value:
        case dict():
            return "{" + ", ".join(f"{_text(key)}: {_flow(item)}" for key, item in value.items()) + "}"
        case list():
            return "[" + ", ".join(map(_flow, value)) + "]"
        case str():
            return _text(value)
        case Number() if "e" in value.text.lower():
            digits, _, exponent = value.text.lower().partition("e")
            return f"{digits if '.' in digits else digits + '.0'}e{int(exponent):+}"
        case None | bool():
            return {None: "null", True: "true", False: "false"}[value]
    return str(value)


def _text(text: str) -> str:
    if _PLAIN.fullmatch(text) and text.lower() not in _WORDS:
        return text
    if text.isprintable() and ("\\" in text or '"' in text):
        return "'" + text.replace("'", "''") + "'"
    return '"' + "".join(_ESCAPES.get(char) or _character(char) for char in text) + '"'


def _character(char: str) -> str:
    if char.isprintable():
        return char
    return f"\\u{ord(char):04x}" if ord(char) <= 0xFFFF else f"\\U{ord(char):08x}"
