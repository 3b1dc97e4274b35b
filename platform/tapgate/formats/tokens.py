"""Columns of JSON tokens: values as they were spelt, cut out of their objects and arrays without being parsed."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import astuple

from tapgate.schema.arrow import Mask, has_value, only_where
from tapgate.schema.values import is_unicode, parse_json, spell_json

Text = bytes | msgspec.Raw  # valid JSON on one line

ABSENT = msgspec.Raw(b"")
_NEWLINE = ord("\n")
_NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f]')
_AT_ONCE = 256  # so few that they stay in the processor's cache

as_lines = msgspec.json.Encoder().encode_lines
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_arrays = msgspec.json.Decoder(list[msgspec.Raw]).decode_lines


def can_match(name: str) -> bool:
    """Tell whether msgspec takes the name for a field or a tag."""
    return is_unicode(name) and not _NEEDS_ESCAPE.search(name)


def as_tokens(texts: pa.Array) -> pa.Array:
    return pa.ExtensionArray.from_storage(pa.json_(), texts)


def tokens_of(values: Iterable[Any]) -> pa.Array:
    """Spell JSON values as a column of tokens."""
    return as_tokens(pa.array([None if value is None else spell_json(value) for value in values], pa.string()))


def is_tokens(column: pa.Array) -> bool:
    return isinstance(column.type, pa.JsonType)


def bytes_at(texts: pa.Array, place: int) -> np.ndarray:
    """Give one byte of each text, and 0 for a null or a shorter one."""
    _, offset_buffer, data = texts.buffers()
    if not len(texts) or not data or not data.size:
        return np.zeros(len(texts), np.uint8)
    offsets = np.frombuffer(offset_buffer, np.int32, len(texts) + 1, texts.offset * 4)
    places = offsets[:-1] + place
    has_byte = (places < offsets[1:]) & has_value(texts)
    found: np.ndarray = np.frombuffer(data, np.uint8).take(places, mode="clip") * has_byte
    return found


class _Lines:
    """Tokens, one to a line. An empty line is a missing value."""

    def __init__(self, lines: bytes) -> None:
        data = np.frombuffer(lines, np.uint8)
        ends = np.flatnonzero(data == _NEWLINE)
        # Each newline is an element too, so that no byte is copied until tokens are picked.
        offsets = np.zeros(2 * len(ends) + 1, np.int32)
        offsets[1::2], offsets[2::2] = ends, ends + 1
        self.count = len(ends)
        self._firsts = data[offsets[:-1:2]]
        self._texts = pa.Array.from_buffers(
            pa.string(), 2 * len(ends), [None, pa.py_buffer(offsets), pa.py_buffer(lines)]
        )

    def pick(self, places: np.ndarray, is_there: Mask | bool = True) -> tuple[pa.Array, Mask]:
        """Give those tokens, with null for `null`, and which of them are not missing."""
        firsts = self._firsts[places]
        present = (firsts != _NEWLINE) & is_there
        return as_tokens(only_where(present & (firsts != ord("n")), self._texts.take(2 * places))), present


def token_column(lines: bytes) -> pa.Array:
    """Read the tokens that `as_lines` has joined."""
    tokens = _Lines(lines)
    return tokens.pick(np.arange(tokens.count))[0]


class Fields(NamedTuple):
    """Objects by field, as in a `ChangeBatch`."""

    columns: dict[str, pa.Array]
    present: dict[str, pa.BooleanArray]


class ObjectSplitter:
    """Gathers JSON objects and gives a column for each of their fields.

    It learns the names as they come. msgspec then decodes an object straight into `struct`, with one token a name.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.count = 0
        self.names = list(names)  # in the order that objects have them
        self._places = {name: place for place, name in enumerate(self.names)}  # in each gathered row
        self._lines: list[bytes] = []
        self._widths: list[int] = []
        self._repeats: list[int] = []
        self._misses = 0
        self._build_struct()

    def _build_struct(self) -> None:
        # A name that cannot be matched keeps its place under one that no object has.
        names = [name if can_match(name) else f"\U0010fffe{place}" for name, place in self._places.items()]
        self.struct = msgspec.defstruct(
            "Fields",
            [(f"f{place}", msgspec.Raw, ABSENT) for place in range(len(names))],
            rename={f"f{place}": name for place, name in enumerate(names)},
            forbid_unknown_fields=True,
            gc=False,
        )
        self._decode = msgspec.json.Decoder(self.struct).decode
        self._decode_lines = msgspec.json.Decoder(self.struct).decode_lines
        self._misses = 0

    def add(self, objects: Sequence[Text], most_names: int | None = None) -> list[int]:
        """Add objects as text. Those that would bring the names past the limit go in empty; return their places."""
        refused = []
        for start in range(0, len(objects), _AT_ONCE):
            place, stop = start, min(start + _AT_ONCE, len(objects))
            rest = iter(objects[start:stop])
            while place < stop:
                decoded: list[Any] = []
                with suppress(ValueError):  # the loop runs in C up to the first object with a new name
                    decoded.extend(map(self._decode, rest))
                self.add_decoded(decoded)
                place += len(decoded)
                if place < stop:
                    fields = fields_of(objects[place])
                    if most_names is not None and len(self._places.keys() | fields.keys()) > most_names:
                        refused.append(place)
                        fields = {}
                    self.add_fields(fields)
                    place += 1
        return refused

    def add_column(self, objects: pa.Array, most_names: int) -> list[int]:
        """As `add`, for a column of objects. Return the refused ones' places among all that is gathered."""
        refused = []
        for lines in in_chunks(objects):
            try:
                self.add_decoded(self._decode_lines(lines))
            except ValueError:
                first = self.count
                refused += [first + place for place in self.add(lines.split(b"\n"), most_names)]
        return refused

    def add_arrays(self, arrays: pa.Array) -> np.ndarray | None:
        """Add the items of a column of arrays, and give their lengths. Give None at one that `struct` does not take."""
        decode_lines = msgspec.json.Decoder(list[self.struct]).decode_lines  # type: ignore[name-defined]
        lengths: list[int] = []
        for lines in in_chunks(arrays):
            try:
                decoded = decode_lines(lines)
            except ValueError:
                return None
            lengths += map(len, decoded)
            self.add_decoded(list(chain.from_iterable(decoded)))
        return np.array(lengths, np.int32)

    def add_decoded(self, structs: Sequence[Any]) -> None:
        """Add objects that were all decoded into one `struct`."""
        if structs:
            self._append(chain.from_iterable(map(astuple, structs)), len(structs[0].__struct_fields__), len(structs))

    def add_fields(self, fields: Mapping[str, msgspec.Raw]) -> None:
        """Add an object that `struct` did not take, and learn its names. This may replace `struct`."""
        if not fields.keys() <= self._places.keys():
            self._learn(list(fields))
        self._append((fields.get(name, ABSENT) for name in self._places), len(self._places), 1)
        self._misses += 1
        known = len(self.struct.__struct_fields__)
        if known < len(self._places) and self._misses * 8 >= known:  # a wide struct takes long to build
            self._build_struct()

    def _learn(self, names: list[str]) -> None:
        """Put each new name before the known one that follows it, so that records keep the order of their fields."""
        before: dict[str, list[str]] = {}
        waiting: list[str] = []
        for name in names:
            if name in self._places:
                before[name], waiting = waiting, []
            else:
                waiting.append(name)
                self._places[name] = len(self._places)
        self.names = [*(name for known in self.names for name in (*before.get(known, ()), known)), *waiting]

    def _append(self, tokens: Iterable[msgspec.Raw], width: int, count: int) -> None:
        self._lines.append(as_lines(tokens))
        self._widths.append(width)
        self._repeats.append(count)
        self.count += count

    def take(self) -> "GatheredObjects":
        """Hand over what is gathered. The names stay known."""
        places = {name: self._places[name] for name in self.names}
        gathered = GatheredObjects(places, self._lines, np.repeat(self._widths, self._repeats).astype(np.int64))
        self._lines, self._widths, self._repeats, self.count = [], [], [], 0
        return gathered


class GatheredObjects(NamedTuple):
    places: dict[str, int]
    lines: list[bytes]
    widths: np.ndarray  # the tokens of each object; those from before a name was learnt have fewer

    def fields(self) -> Fields:
        tokens, starts = _Lines(b"".join(self.lines)), np.cumsum(self.widths) - self.widths
        fields = Fields({}, {})
        for name, place in self.places.items():
            is_there = self.widths > place
            if is_there.any():
                column, present = tokens.pick((starts + place) * is_there, is_there)
                if present.any():
                    fields.columns[name] = column
                    if not present.all():
                        fields.present[name] = pa.array(present)
        return fields


def fields_of(text: Text) -> dict[str, msgspec.Raw]:
    try:
        return _decode_fields(text)
    except ValueError:  # NaN or half a surrogate pair, which only Python's parser takes
        return spelt_fields(parse_json(bytes(text).decode()))


def spelt_fields(record: Mapping[str, Any]) -> dict[str, msgspec.Raw]:
    return {name: msgspec.Raw(spell_json(value)) for name, value in record.items()}


def split_records(records: Iterable[Mapping[str, Any]]) -> Fields:
    """Give a column of tokens for each field of some parsed records."""
    splitter = ObjectSplitter()
    splitter.add([spell_json(record).encode() for record in records])
    return splitter.take().fields()


def split_arrays(texts: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Give the length of each JSON array, and the tokens of all their items."""
    lengths: list[int] = []
    lines = []
    for chunk in in_chunks(texts):
        try:
            arrays = _decode_arrays(chunk)
        except ValueError:
            parsed = map(parse_json, chunk.decode().split("\n"))
            arrays = [[msgspec.Raw(spell_json(item)) for item in items] for items in parsed]
        lengths += map(len, arrays)
        lines.append(as_lines(chain.from_iterable(arrays)))
    return np.array(lengths, np.int32), token_column(b"".join(lines))


def in_chunks(texts: pa.Array) -> Iterator[bytes]:
    """Yield JSON texts that are not null, some at a time and one to a line."""
    if holds_byte(texts, "\n"):  # JSON has a bare newline only between its tokens
        texts = pc.replace_substring(texts, "\n", " ")
    ends = np.append(np.arange(0, len(texts), _AT_ONCE), len(texts)).astype(np.int32)
    yield from pc.binary_join(pa.ListArray.from_arrays(ends, texts), "\n").view(pa.binary()).to_pylist()


def holds_byte(texts: pa.Array, char: str) -> bool:
    """Tell quickly whether any of the texts may hold an ASCII character."""
    data = texts.buffers()[2]
    return data is not None and bool((np.frombuffer(data, np.uint8) == ord(char)).any())


def joined(texts: pa.Array, separator: str) -> bytes:
    as_one = pa.ListArray.from_arrays(pa.array([0, len(texts)], pa.int32()), texts)
    text: bytes = pc.binary_join(as_one, separator)[0].as_buffer().to_pybytes()
    return text
