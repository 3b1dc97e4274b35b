"""What a commit does for the columns of numbers that it widens."""

from collections.abc import Iterator

from tapgate.destinations.sql.session import TARGET, SqlSession, TableShape
from tapgate.schema import types as t
from tapgate.schema.evolve import changes
from tapgate.schema.widening import is_widening


def widened_columns(shape: TableShape, before: TableShape) -> dict[str, t.Type]:
    """Give their new types by dotted name."""
    found = changes(t.Struct(before.fields), t.Struct(shape.fields))
    return {column: new for column, old, new in found if new and is_widening(old, new)}


def take_back_variants(session: SqlSession, name: str, shape: TableShape, before: TableShape) -> Iterator[str]:
    """Give a widened column the numbers that went to its variants. One that it holds only roughly stays there too."""
    names = {field.name for field in shape.fields if field.variant}
    pairs = [
        (column, type_, f"{column}__v_{kind}", t.VARIANT_TYPES[kind])
        for column, type_ in widened_columns(shape, before).items()
        for kind in (("string",) if isinstance(type_, t.Text) else ("double", "integer", "decimal"))
        if f"{column}__v_{kind}" in names and (isinstance(type_, t.Numeric) or type_ == t.VARIANT_TYPES[kind])
    ]
    # A value that is read masked must not be written back.
    protected = {policy.column for policy in session.policies(shape.name)} if pairs else set()
    for column, type_, variant, variant_type in pairs:
        if {column, variant} & protected:
            continue
        exact = f"{TARGET}.{session.quote(variant)}"
        nearest, is_exact, fits = exact, "TRUE", f"{exact} IS NOT NULL"
        if isinstance(type_, t.Numeric):
            nearest = session.as_number(exact, type_)
            is_exact = f"{session.as_number(nearest, variant_type)} = {exact}"
            # A little short of the column's range, so that no rounding leaves it.
            limit = 10 ** (type_.precision - type_.scale) * (1 - 1e-9) - 10**-type_.scale / 2
            fits = f"abs({session.as_number(exact, t.Double())}) < {limit:.12e}"
        yield (
            f"UPDATE {session.table(name)} AS {TARGET} SET {session.quote(column)} = {nearest}, "
            f"{session.quote(variant)} = CASE WHEN {is_exact} THEN NULL ELSE {exact} END WHERE {fits}"
        )
