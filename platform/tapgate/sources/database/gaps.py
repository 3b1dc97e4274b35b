"""Whether a part of a table can be read anew, or all of it must be."""

from collections.abc import Sequence

from tapgate.core.scopes import FieldScope, Values
from tapgate.core.stored import Table
from tapgate.schema import types as t
from tapgate.schema.scalars import MISFIT, reader_for
from tapgate.sources.base import Request
from tapgate.sources.database.base import Gap
from tapgate.sources.database.stream import TableStream

# By JSON Schema's format or type, the stored types that compare values as the source does.
_ALIKE: dict[str, tuple[type[t.Type], ...]] = {
    "integer": (t.Integer, t.Numeric),
    "decimal": (t.Numeric,),
    "date": (t.Date,),
    "date-time": (t.Timestamp,),
    "boolean": (t.Boolean,),
    "string": (t.Text,),
}


def scopes_to_replace(gap: Gap, stream: TableStream, request: Request) -> Sequence[FieldScope] | None:
    """Give None where the destination could not find exactly the rows that the source has in the gap's scopes."""
    if not stream.merges or gap.outdated == []:
        return ()
    if gap.outdated is None or (table := stream.changeable_table(request)) is None:
        return None
    return gap.outdated if all(_is_exact(scope, stream, table) for scope in gap.outdated) else None


def _is_exact(scope: FieldScope, stream: TableStream, table: Table) -> bool:
    stored = [field for field in table.row.fields if field.source == scope.field]
    if scope.field not in stream.plain or len(stored) != 1:  # some values lie in a variant
        return False
    schema = stream.column(scope.field, "the partition key").schema
    kind = schema.get("format", schema["type"][0]).partition("(")[0]
    if not isinstance(stored[0].type, _ALIKE.get(kind, ())):
        return False
    if isinstance(scope, Values):
        texts = list(scope.values)
    elif kind == "string":  # a number with more digits than any destination has
        return False
    else:
        texts = [end for end in (scope.low, scope.high) if end is not None]
    if any(value is MISFIT for value in map(reader_for(stored[0].type, cast=True), texts)):
        return False
    return scope.inside is None or _is_exact(scope.inside, stream, table)
