from dataclasses import dataclass

import pyarrow as pa


@dataclass(frozen=True)
class Bulk:
    """Records as columns, which a source may send between two lines. Each row means its `arrow_records.json_rows`.

    A column may have any type, and another in each batch. One that the batch lacks is a missing field.
    """

    stream: str
    batch: pa.RecordBatch
    version: int | None = None
    extracted_at: int | None = None  # microseconds since 1970
