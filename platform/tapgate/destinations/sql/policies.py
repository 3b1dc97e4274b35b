"""Refusing a change that would put rows where a table's policies do not cover them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from tapgate.core.errors import DestinationError
from tapgate.core.load import TableLoad
from tapgate.destinations.sql.session import Policy, SqlSession, TableShape
from tapgate.schema import types as t

_NAMED = 5


def check_alteration(session: SqlSession, shape: TableShape, before: TableShape) -> None:
    """Refuse to add a bare variant beside a protected column, or to write back what may have been read masked."""
    known = dict(_columns(before.fields))
    variants = [name for name, field in _columns(shape.fields) if field.variant and name not in known]
    if shape.part and shape.part.rekeys and not shape.part.is_swapped:
        check_rewrite(session, shape.name)
    if variants:
        _check_variants(session, shape, variants, [policy for policy in session.policies(shape.name) if policy.column])


def check_rewrite(session: SqlSession, name: str) -> None:
    if policies := [policy for policy in session.policies(name) if policy.column]:
        cause = "Merging its stored rows by their keys would write back values that may have been read masked"
        raise refusal(session.dataset, name, policies, cause, "Sync the stream with --full-refresh")


def check_history(session: SqlSession, name: str) -> None:
    if policies := [policy for policy in session.policies(name) if policy.column]:
        cause = "History compares its stored rows and writes them back, and they may be read masked"
        raise refusal(session.dataset, name, policies, cause, "Put the policy on a view of the table instead")


def check_rebuild(
    session: SqlSession, shape: TableShape, before: TableShape | None, policies: Sequence[Policy]
) -> None:
    """Refuse a rebuild that cannot be done inside the table that has the policies."""
    columns = dict(_columns(shape.fields))
    if left := [policy for policy in policies if policy.column and policy.column not in columns]:
        cause = "The stream no longer has that column, and its values may now come in a bare one"
        step = "Protect any column that takes its place, drop the old one, and run again"
        raise refusal(session.dataset, shape.name, left, cause, step)
    _check_variants(session, shape, [name for name, field in columns.items() if field.variant], policies)
    if before and shape.part:
        _check_new_children(session, shape.part, before, policies)
    if session.ddl_in_transaction:
        return
    if before is None and session.number(f"SELECT count(*) FROM {session.table(shape.name)}"):
        cause = "It holds rows of an earlier table, and a new one in its place would be bare"
        raise refusal(session.dataset, shape.name, policies, cause, "Empty the table, and run again")
    if before and not session.can_keep(shape):
        old = {field.name: field.type for field in before.fields}
        retyped = [field for field in shape.fields if old.get(field.name, field.type) != field.type]
        changes = ", ".join(f"{field.name} becomes {t.describe(field.type)}" for field in retyped[:_NAMED])
        cause = f"This refresh needs a new table ({changes or 'its format, partitioning or types differ'})"
        step = "Make that change by hand, or create the table anew with its policies, and refresh again"
        raise refusal(session.dataset, shape.name, policies, f"{cause}, which would be bare", step)


def check_copy(session: SqlSession, name: str, widened: Mapping[str, t.Type]) -> None:
    """Refuse to widen columns by replacing a table that has policies."""
    if policies := session.policies(name):
        changes = ", ".join(f"{column} becomes {t.describe(type_)}" for column, type_ in list(widened.items())[:_NAMED])
        cause = f"The source's numbers need a new table ({changes}), which would be bare"
        step = "Make that change by hand, or set the contract's `types` to freeze, and run again"
        raise refusal(session.dataset, name, policies, cause, step)


def check_drop(session: SqlSession, name: str) -> None:
    """Refuse to drop a protected child table, whose values a refresh may bring in another table."""
    if policies := [policy for policy in session.policies(name) if policy.hides]:
        cause = "The stream no longer has that child table, and its values may now come in a bare column"
        step = "Protect any column that takes its place, drop the table, and run again"
        raise refusal(session.dataset, name, policies, cause, step)


def check_shadow(session: SqlSession, name: str, shadow: str) -> None:
    """Refuse to copy a shadow over a table that has got policies since. A copy has only those of its source."""
    policies = session.policies(name)
    kept = session.policies(shadow) if policies else []
    if lost := [policy for policy in policies if policy not in kept]:
        cause = f"The rows of its last refresh wait in {session.dataset}.{shadow}, whose copy would lack that"
        raise refusal(session.dataset, name, lost, cause, "Give that table the same, and run again")


def refusal(dataset: str, table: str, policies: Iterable[Policy], cause: str, step: str) -> DestinationError:
    names = list(dict.fromkeys(map(str, policies)))
    listed = ", ".join(names[:_NAMED])
    if len(names) > _NAMED:
        listed += f" and {len(names) - _NAMED:,} more"
    return DestinationError(f"The table {dataset}.{table} has {listed}. {cause}, so it was left as it is. {step}.")


def _check_variants(
    session: SqlSession, shape: TableShape, variants: Iterable[str], policies: Sequence[Policy]
) -> None:
    protected = {policy.column for policy in policies}
    for variant in variants:
        base = variant.rpartition("__v_")[0]
        # The variant of an object takes the values of all its fields, nested or flattened.
        on_base = [policy for policy in policies if f"{policy.column}.".startswith((f"{base}.", f"{base}__"))]
        if on_base and variant not in protected:
            type_ = t.describe(dict(_columns(shape.fields))[variant].type)
            cause = f"Values that {base} cannot hold would go to the bare column {variant}"
            step = f"Add that column ({type_}) with the same protection, or set the contract's `types` to freeze"
            raise refusal(session.dataset, shape.name, on_base, cause, step)


def _check_new_children(session: SqlSession, part: TableLoad, before: TableShape, policies: Sequence[Policy]) -> None:
    stored = {field.name for field in before.fields}
    on_table = [policy for policy in policies if policy.hides and not policy.column]
    if not on_table:
        return
    for child in part.layout.children:
        if child.lists[0][0] in stored or "__".join(child.lists[0]) in stored:
            cause = f"This refresh would move its values to the bare table {child.name}"
            step = "Keep the stream's `nesting` as it was, or drop the table and protect the new ones after the refresh"
            raise refusal(session.dataset, before.name, on_table, cause, step)


def _columns(fields: Iterable[t.Field], parent: str = "") -> Iterator[tuple[str, t.Field]]:
    """Yield each field with its dotted name, through structs and lists."""
    for field in fields:
        yield parent + field.name, field
        inner = field.type.item if isinstance(field.type, t.List) else field.type
        if isinstance(inner, t.Struct):
            yield from _columns(inner.fields, f"{parent}{field.name}.")
