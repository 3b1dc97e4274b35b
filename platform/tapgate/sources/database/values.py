"""Columns of text, as databases print values, to Arrow."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.settings import MAX_DEPTH
from tapgate.formats.arrow_records import json_values
from tapgate.formats.tokens import as_tokens
from tapgate.schema.arrow import as_mask, only_where
from tapgate.schema.values import dump_json


def nullable(kind: str, **keywords: Any) -> dict[str, Any]:
    return {"type": [kind, "null"], **keywords}


def json_column(values: Sequence[Any]) -> pa.Array:
    return pa.array([None if value is None else dump_json(value) for value in values], pa.json_())


def json_documents(texts: pa.Array) -> pa.Array:
    """Give valid JSON as a column of it. A document that nests too deep to be worked on becomes a JSON string."""
    is_long = pc.greater(pc.binary_length(texts), 2 * MAX_DEPTH)
    long = texts.filter(is_long)
    may_be_deep = pc.greater(pc.add(pc.count_substring(long, "{"), pc.count_substring(long, "[")), MAX_DEPTH)
    if may_be_deep.true_count:
        rows = pc.replace_with_mask(is_long, pa.array(as_mask(is_long)), may_be_deep).fill_null(False)
        texts = pc.replace_with_mask(texts, rows, json_column(json_values(as_tokens(texts.filter(rows)))).storage)
    return as_tokens(texts)


def typed(texts: pa.Array, type_: pa.DataType) -> pa.Array:
    """Parse texts. One that the type cannot hold, such as `infinity`, stays text for the contract to judge.

    The column is then JSON, in which the other values keep the spelling that they have in any other batch.
    """
    try:
        return _cast(texts, type_)
    except pa.ArrowInvalid:
        if pa.types.is_decimal(type_):
            return _long_decimals(texts, type_)
        distinct = texts.dictionary_encode()
        return json_column(_values_or_texts(distinct.dictionary, type_)).take(distinct.indices)


def _long_decimals(texts: pa.Array, type_: pa.DataType) -> pa.Array:
    """Find by pattern the numbers that are too long for the type, since a column of quotients has little else."""
    fits = as_mask(pc.match_substring_regex(texts, _form(type_, "0*")))
    fitting = json_column(json_values(_cast(only_where(fits, texts), type_))).storage
    return as_tokens(pc.coalesce(fitting, pc.binary_join_element_wise('"', texts, '"', "")))


def _form(decimal: pa.DataType, padding: str = "") -> str:
    return rf"^-?0*\d{{0,{decimal.precision - decimal.scale}}}(\.\d{{0,{decimal.scale}}}{padding})?$"


def _values_or_texts(texts: pa.Array, type_: pa.DataType) -> list[Any]:
    try:
        return json_values(_cast(texts, type_))
    except pa.ArrowInvalid:
        half = len(texts) // 2
        return (
            _values_or_texts(texts[:half], type_) + _values_or_texts(texts[half:], type_)
            if half
            else list(texts.to_pylist())
        )


def _cast(texts: pa.Array, type_: pa.DataType) -> pa.Array:
    if pa.types.is_decimal(type_) and _fails(texts, _form(type_)):  # Arrow's parser wraps around on too many digits
        texts = pc.replace_substring_regex(texts, rf"(\.\d{{{type_.scale}}})0+$", r"\1")
        if _fails(texts, _form(type_)):
            raise pa.ArrowInvalid
    if pa.types.is_time(type_):  # Arrow reads no time of day from text
        return pc.binary_join_element_wise("1970-01-01 ", texts, "").cast(pa.timestamp("us")).cast(type_)
    return texts.cast(type_)


def _fails(texts: pa.Array, form: str) -> bool:
    return not pc.all(pc.match_substring_regex(texts, form), min_count=0).as_py()
