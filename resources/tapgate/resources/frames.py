"""Between Arrow and what assets take and return. pandas is imported only when asked for, as it is slow to load."""

import sys
from typing import Any

import pyarrow as pa

from tapgate.core.errors import ConfigError


def as_annotated(table: pa.Table, annotation: Any, where: str) -> Any:
    if annotation is pa.Table:
        return table
    import pandas as pd

    if annotation not in (pd.DataFrame, Any):
        raise ConfigError(f"{where} is annotated {annotation}. Annotate it as pandas.DataFrame or pyarrow.Table.")
    # NumPy types would turn integers beside a null into floats, in lists and structs too.
    return table.to_pandas(types_mapper=pd.ArrowDtype)


def as_arrow(value: object, where: str) -> pa.Table:
    if isinstance(value, pa.Table):
        return value
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.DataFrame):
        raise ConfigError(f"{where} returned {type(value).__name__}. Return a pandas.DataFrame or a pyarrow.Table.")
    # An index is data unless it only numbers the rows, or repeats columns.
    index = value.index
    is_data = any(name not in value.columns for name in index.names) if any(index.names) else index.dtype.kind != "i"
    try:
        frame = value.reset_index() if is_data and (len(index) or any(index.names)) else value
        return pa.Table.from_pandas(frame.rename(columns=str), preserve_index=False)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        cause = "; ".join(map(str, error.args))
        raise ConfigError(
            f"{where} returned a DataFrame that Arrow cannot hold: {cause}. Give each column one type and its own name."
        ) from None
