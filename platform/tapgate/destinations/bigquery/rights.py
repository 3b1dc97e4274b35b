"""The rights that loading into BigQuery takes, and the SQL that gives them."""

from collections.abc import Iterator

from tapgate.core.errors import DestinationError
from tapgate.core.findings import Finding, tried
from tapgate.destinations.bigquery.service import ONCE, Service
from tapgate.destinations.sql.own_tables import STATE

_ON_A_TABLE = [f"bigquery.tables.{right}" for right in ("get", "getData", "update", "updateData", "delete")]
_ROLE = "roles/bigquery.dataEditor"


def check_rights(service: Service) -> Iterator[Finding]:
    """BigQuery tells a caller's rights only on a table, so those on a new dataset cannot be tried."""
    dataset = service.address.dataset
    yield from tried("running a job", lambda: list(service.rows("SELECT 1")))
    subject, needs = f"writing to the dataset {dataset}", f"It takes {_ROLE} on the dataset"
    grant = f'GRANT `{_ROLE}` ON SCHEMA `{service.project}.{dataset}` TO "serviceAccount:{service.account}"'
    sql = (grant,) if service.account else ()
    try:
        has_state = STATE in service.table_names()
    except DestinationError as error:
        yield Finding(subject, "failed", str(error), sql)
        return
    if not has_state:
        yield Finding(subject, "warning", f"Only a first sync can try this. {needs}, or on the project to create it.")
        return
    try:
        with service.calling() as client:
            held = client.test_iam_permissions(service.reference.table(STATE), _ON_A_TABLE, **ONCE)
    except DestinationError as error:
        yield Finding(subject, "warning", f"The rights could not be read. {error}")
        return
    if missing := [right for right in _ON_A_TABLE if right not in held.get("permissions", ())]:
        yield Finding(subject, "failed", f"{needs}. Missing: {', '.join(missing)}.", sql)
    else:
        yield Finding(subject)
