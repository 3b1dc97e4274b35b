"""Reading a whole column as one scalar type.

Each cast takes only the spellings that Arrow is sure to read as `schema.scalars` does, and leaves null for the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from tapgate.formats.arrow_records import json_values
from tapgate.formats.tokens import (
    as_lines,
    as_tokens,
    bytes_at,
    holds_byte,
    in_chunks,
    is_tokens,
    joined,
    token_column,
    tokens_of,
)
from tapgate.schema import types as t
from tapgate.schema.arrow import TIMESTAMP, Mask, arrow_type, as_mask, has_value, only_where, patched
from tapgate.schema.scalars import BELOW_A_MICROSECOND, FIRST_MICROS, LAST_MICROS, MISFIT, SURE_DIGITS, reader_for

# Not 29 February, nor the years that a zone could push out of range.
_DAY = (
    r"(?:[1-8]\d{3}|9[0-8]\d\d)-"
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,6})?"
_ZONE = r"(?:Z|[+-](?:[01]\d|2[0-3])(?::?[0-5]\d)?)"
_INTEGER = r"0|-?[1-9]\d{0,17}|-?(?:[1-8]\d|9[01])\d{17}"
_OF_17_DIGITS = "|".join(rf"[1-9]\d{{{whole - 1}}}\.\d{{1,{17 - whole}}}" for whole in range(1, 17))
_DOUBLE = rf"0|-?[1-9]\d{{0,14}}|-?(?:0\.0{{0,20}}\d{{1,17}}|{_OF_17_DIGITS})(?:[eE][+-]?\d\d?)?"
_NUMBER_STARTS = np.frombuffer(b"-0123456789", np.uint8)
_BOOLEAN_STARTS = np.frombuffer(b"tf", np.uint8)
_MICROS_IN = {"s": 10**6, "ms": 10**3, "us": 1}
_MICROS_A_DAY = 86_400 * 10**6

_decode_texts = msgspec.json.Decoder(list[str]).decode
_decode_as_spelt = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


class Spelt(NamedTuple):
    """A column's values by how JSON spells them. Each part is null where a value is of the other, or of neither."""

    bare: pa.Array  # numbers, booleans, objects and arrays, as tokens
    text: pa.Array  # strings, without their quotes and escapes


def spelling_of(column: pa.Array) -> Spelt:
    nothing = pa.nulls(len(column), pa.string())
    if is_tokens(column):
        tokens = column.storage
        is_text = bytes_at(tokens, 0) == ord('"')
        if not is_text.any():
            return Spelt(tokens, nothing)
        return Spelt(only_where(~is_text, tokens), _unquoted(only_where(is_text, tokens)))
    return Spelt(nothing, column if types.is_string(column.type) else nothing)


def _unquoted(tokens: pa.Array) -> pa.Array:
    tokens = only_where(as_mask(pc.ends_with(tokens, '"')), tokens)
    texts = pc.binary_slice(tokens.view(pa.binary()), 1, -1).view(pa.string())
    if not holds_byte(texts, "\\"):
        return texts
    is_escaped = as_mask(pc.match_substring(texts, "\\"))
    try:
        unescaped = _decode_texts(b"[%b]" % joined(tokens.filter(is_escaped), ","))
    except ValueError:  # half a surrogate pair
        return _unquoted(only_where(~as_mask(pc.match_substring_regex(tokens, r"\\u[dD]")), tokens))
    return pc.replace_with_mask(texts, pa.array(is_escaped), pa.array(unescaped, pa.string()))


def cast_column(column: pa.Array, spelt: Spelt, type_: t.Type, cast: bool) -> pa.Array:
    """Give the column as that type. `cast` is the stream's setting, which lets text be read as a number."""
    if (typed := _cast_typed(column, type_)) is not None:
        return typed
    bare, text = spelt
    if isinstance(type_, t.Timestamp | t.Date) and (times := _cast_all_times(text, type_)) is not None:
        return times
    is_decimal = types.is_decimal(column.type) and not isinstance(type_, t.Text)
    if types.is_integer(column.type) or is_decimal or (types.is_float64(column.type) and isinstance(type_, t.Numeric)):
        bare = column.cast(pa.string())
    result = pa.nulls(len(column), arrow_type(type_))
    for source, pattern, convert in _spellings(type_, bare, text, cast):
        if source.null_count < len(source) and result.null_count > column.null_count:
            matching = (
                only_where(as_mask(pc.match_substring_regex(source, f"^(?:{pattern})$")), source) if pattern else source
            )
            read = convert(matching).cast(result.type)
            if isinstance(type_, t.Double):
                read = _without_rounded(matching, read)
            result = read if result.null_count == len(result) else pc.coalesce(result, read)
    return result


def _without_rounded(texts: pa.Array, doubles: pa.Array) -> pa.Array:
    """Leave null where a long number is not the shortest form of its double."""
    is_doubtful = as_mask(pc.greater(pc.binary_length(texts), SURE_DIGITS))
    if not is_doubtful.any():
        return doubles
    given, shortest = texts.filter(is_doubtful), doubles.filter(is_doubtful).cast(pa.string())
    differs = as_mask(pc.not_equal(given, shortest))
    if differs.any():  # perhaps only in its zeros or its exponent
        given, shortest = _digits(given.filter(differs)), _digits(shortest.filter(differs))
        differs[differs.copy()] = as_mask(pc.not_equal(given, shortest))
    is_doubtful[is_doubtful.copy()] = differs
    return only_where(~is_doubtful, doubles)


def _digits(numbers: pa.Array) -> pa.Array:
    if holds_byte(numbers, "e") or holds_byte(numbers, "E"):
        numbers = pc.replace_substring_regex(numbers, "[eE].*", "")
    return pc.ascii_trim(pc.replace_substring(numbers, ".", ""), "-0")


def has_nanoseconds(column: pa.Array) -> Mask:
    """Mark the times of an Arrow column that have digits below a microsecond."""
    if (types.is_timestamp(column.type) or types.is_time(column.type)) and column.type.unit == "ns":
        is_finer: Mask = _as_numbers(column, pa.int64()) % 1000 != 0
        return is_finer
    return np.zeros(len(column), bool)


def has_cut_time(column: pa.Array) -> bool:
    """Tell whether any time has digits below a microsecond, be it typed or spelt."""
    is_spelt_so = as_mask(pc.match_substring_regex(spelling_of(column).text, BELOW_A_MICROSECOND))
    return bool((is_spelt_so | has_nanoseconds(column)).any())


def _spellings(
    type_: t.Type, bare: pa.Array, text: pa.Array, cast: bool
) -> list[tuple[pa.Array, str | None, Callable[[pa.Array], pa.Array]]]:
    """List where values of the type may come from, the pattern that they must match, and the step before a cast."""

    def same(texts: pa.Array) -> pa.Array:
        return texts

    def in_utc(texts: pa.Array) -> pa.Array:
        return texts.cast(pa.timestamp("us"))

    def on_a_day(texts: pa.Array) -> pa.Array:  # Arrow reads no time of day from text
        return in_utc(pc.binary_join_element_wise("1970-01-01 ", texts, ""))

    def numbers_and_booleans(tokens: pa.Array) -> pa.Array:
        starts = np.concatenate([_NUMBER_STARTS, _BOOLEAN_STARTS]) if cast else _NUMBER_STARTS
        return only_where(np.isin(bytes_at(tokens, 0), starts), pc.ascii_rtrim_whitespace(tokens))

    match type_:
        case t.Timestamp():
            return [(text, f"{_DAY}[T ]{_CLOCK}{_ZONE}", same), (text, f"{_DAY}(?:[T ]{_CLOCK})?", in_utc)]
        case t.Date():
            return [(text, _DAY, same)]
        case t.Time():
            return [(text, _CLOCK, on_a_day)]
        case t.Text() if cast or type_.takes_numbers:
            return [(text, None, same), (bare, None, numbers_and_booleans)]
        case t.Text():
            return [(text, None, same)]
        case t.Numeric():
            whole, scale = type_.precision - type_.scale, type_.scale
            digits = rf"-?(?:0|[1-9]\d{{0,{whole - 1}}})" if whole else "-?0"
            patterns = [rf"{digits}(?:\.\d{{1,{scale}}})?" if scale else digits] * 2
            cast = cast or type_.takes_text
        case t.Double():
            patterns = [_DOUBLE] * 2
        case t.Integer():
            patterns = [_INTEGER] * 2
        case _:
            patterns = ["true|false"] * 2
    return [(bare, patterns[0], same), (text, patterns[1], same)] if cast else [(bare, patterns[0], same)]


def _cast_typed(column: pa.Array, type_: t.Type) -> pa.Array | None:
    """Give None unless the column has a type of that kind, and every value fits."""
    given = column.type
    if isinstance(type_, t.Timestamp) and types.is_timestamp(given):
        ticks = _as_numbers(column, pa.int64())
        if given.unit == "ns":
            return pa.array(ticks // 1000, TIMESTAMP, mask=~has_value(column))
        return _within_our_years(column, ticks, _MICROS_IN[given.unit]).cast(TIMESTAMP)
    if isinstance(type_, t.Date) and types.is_date32(given):
        return _within_our_years(column, _as_numbers(column, pa.int32()), _MICROS_A_DAY)
    match type_:
        case t.Integer():
            fits = types.is_integer(given)
        case t.Double():
            fits = types.is_float64(given) or types.is_float32(given)
        case t.Numeric():
            fits = types.is_decimal(given) and given.scale == type_.scale and given.precision <= type_.precision
        case t.Boolean():
            fits = types.is_boolean(given)
        case _:
            fits = isinstance(type_, t.Time) and types.is_time(given)
    if isinstance(type_, t.Integer) and is_tokens(column):  # JSON has no other spelling that Arrow would take
        return _try_cast(column.storage, pa.int64())
    return _try_cast(column, arrow_type(type_)) if fits else None


def _try_cast(column: pa.Array, type_: pa.DataType) -> pa.Array | None:
    try:
        column[:16].cast(type_)  # Arrow words an error for every value that it refuses
        return column.cast(type_)
    except pa.ArrowInvalid:
        return None


def _cast_all_times(text: pa.Array, type_: t.Timestamp | t.Date) -> pa.Array | None:
    """Give None unless Arrow reads every text, which is quicker to try than to match a pattern."""
    if (times := _try_cast(text, arrow_type(type_))) is None:
        return None
    if isinstance(type_, t.Date):
        return _within_our_years(times, _as_numbers(times, pa.int32()), _MICROS_A_DAY)
    # Arrow also takes an hour without minutes, a point without digits, and the year 0.
    has_minutes = bytes_at(text, 13) == ord(":")
    has_digits = (bytes_at(text, 19) != ord(".")) | (bytes_at(text, 20) - ord("0") < 10)
    ticks = _as_numbers(times, pa.int64())
    return only_where(has_minutes & has_digits & (ticks > FIRST_MICROS + _MICROS_A_DAY) & (ticks <= LAST_MICROS), times)


def _as_numbers(column: pa.Array, width: pa.DataType) -> np.ndarray:
    numbers: np.ndarray = column.view(width).fill_null(0).to_numpy()
    return numbers


def _within_our_years(column: pa.Array, ticks: np.ndarray, micros_a_tick: int) -> pa.Array:
    return only_where((ticks >= FIRST_MICROS // micros_a_tick) & (ticks <= LAST_MICROS // micros_a_tick), column)


def compact_json(column: pa.Array, levels: int) -> pa.Array:
    """Give what a JSON column stores, and null for the values that may nest past `levels`."""
    if not is_tokens(column):
        return pa.nulls(len(column), pa.string())
    tokens = column.storage
    brackets = pc.add(pc.count_substring(tokens, "{"), pc.count_substring(tokens, "["))
    is_shallow = as_mask(pc.less_equal(brackets, levels))
    lines = []
    for chunk in in_chunks(tokens.filter(is_shallow)):
        texts = chunk.split(b"\n")
        values: list[object] = []
        rest = iter(texts)
        while len(values) < len(texts):
            try:
                values.extend(map(_decode_as_spelt, rest))
            except ValueError:  # NaN or half a surrogate pair
                values.append(None)
        lines.append(as_lines(values))
    return spread(token_column(b"".join(lines)).storage, is_shallow)


def spread(values: pa.Array, places: Mask) -> pa.Array:
    """Undo a filter: give the values at those places, and null at the others."""
    return values if places.all() else values.take(pa.array(np.cumsum(places) - 1, mask=~places))


def distinct_values(column: pa.Array, rows: Mask) -> tuple[list[object], np.ndarray]:
    """Give the different JSON values of some rows, none of them null, and for each row the place of its own."""
    cells = column.filter(rows)
    distinct = (cells if is_tokens(cells) else tokens_of(json_values(cells))).storage.dictionary_encode()
    return json_values(as_tokens(distinct.dictionary)), distinct.indices.to_numpy()


def read_metadata(column: pa.Array, type_: t.Type) -> tuple[pa.Array, Mask]:
    """Read a version or a time that no contract covers. Give null for an empty text, and mark what is no such value."""
    if (
        is_tokens(column)
        and len(column) > 1
        and pc.all(pc.equal(column.storage, column.storage[0]), skip_nulls=False).as_py()
    ):
        value, is_misfit = read_metadata(column[:1], type_)  # most taps give one to many records
        return pa.repeat(value[0], len(column)), is_misfit.repeat(len(column))
    values = cast_column(column, spelling_of(column), type_, cast=True)
    doubtful, misfits = has_value(column) & ~has_value(values), np.zeros(len(column), bool)
    if doubtful.any():
        distinct, places = distinct_values(column, doubtful)
        read = reader_for(type_, cast=True)
        stored = [None if value in (None, "") else read(value) for value in distinct]
        misfits[doubtful] = np.array([value is MISFIT for value in stored])[places]
        fitting = pa.array([None if value is MISFIT else value for value in stored], values.type)
        values = patched(values, doubtful, fitting, places)
    return values, misfits
