"""Rows as Parquet files of a size that Snowflake loads well."""

from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tapgate.core.errors import DestinationError
from tapgate.schema.arrow import grouped

FILE_BYTES = 100 << 20
GROUP_BYTES = 32 << 20  # in memory


def parquet_files(batches: Iterable[pa.RecordBatch], folder: Path) -> Iterator[Path]:
    """Each file is removed when the next is asked for."""
    groups = grouped(batches, GROUP_BYTES)
    try:
        for number in count():
            if (first := next(groups, None)) is None:
                return
            path = folder / f"{number}.parquet"
            with pq.ParquetWriter(path, first.schema, compression="snappy") as writer:
                writer.write_table(first)
                while path.stat().st_size < FILE_BYTES and (group := next(groups, None)) is not None:
                    writer.write_table(group)
            yield path
            path.unlink()
    except OSError as error:
        raise DestinationError(
            f"The load could not be prepared: {error}. Nothing of it is stored. Point TMPDIR at a larger disk."
        ) from None
