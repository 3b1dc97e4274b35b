"""The rights that loading into Snowflake takes, and the SQL that gives them."""

from collections.abc import Iterator

from tapgate.core.errors import DestinationError
from tapgate.core.findings import Finding
from tapgate.destinations.snowflake.catalog import SnowflakeCatalog
from tapgate.destinations.snowflake.columns import quoted
from tapgate.destinations.snowflake.connection import Account, SnowflakeConnection


def check_rights(connection: SnowflakeConnection, account: Account, dataset: str) -> Iterator[Finding]:
    name, warehouse = connection.rows("SELECT CURRENT_ROLE(), CURRENT_WAREHOUSE()")[0]
    role, database = quoted(name), quoted(account.database)
    if not warehouse:
        wanted = account.login.get("warehouse")
        sql = (f"GRANT USAGE ON WAREHOUSE {wanted!s} TO ROLE {role}",) if wanted else ()
        yield Finding(
            "a warehouse", "failed", "The session has none. Set `warehouse` to one that the role may use.", sql
        )
    else:
        yield Finding(f"the warehouse {warehouse}")
    try:
        catalog = SnowflakeCatalog(connection, account.database, dataset)
        has_schema = catalog.is_shown()
    except DestinationError as error:
        yield Finding(
            "USAGE on the database", "failed", str(error), (f"GRANT USAGE ON DATABASE {database} TO ROLE {role}",)
        )
        return
    place, rights = f"DATABASE {database}", ["CREATE SCHEMA"]
    if has_schema:
        place, rights = f"SCHEMA {catalog.schema}", ["USAGE", "CREATE TABLE"]
        rights += ["CREATE ICEBERG TABLE"] if account.is_iceberg else []
    try:
        held = _held(connection, place)
    except DestinationError as error:
        yield Finding(f"{', '.join(rights)} on the {place}", "warning", f"The grants could not be read. {error}")
        return
    for right in rights:
        if held & {right, "OWNERSHIP"}:
            yield Finding(f"{right} on the {place}")
        else:
            yield Finding(f"{right} on the {place}", "failed", sql=(f"GRANT {right} ON {place} TO ROLE {role}",))


def _held(connection: SnowflakeConnection, place: str) -> set[str]:
    """Name the privileges that the session has there, through any of its roles."""
    grants = connection.records(f"SHOW GRANTS ON {place}")
    tests = {"ROLE": "IS_ROLE_IN_SESSION", "DATABASE_ROLE": "IS_DATABASE_ROLE_IN_SESSION"}
    grantees = {(grant["granted_to"], grant["grantee_name"]) for grant in grants if grant["granted_to"] in tests}
    active = {(kind, name) for kind, name in grantees if connection.rows(f"SELECT {tests[kind]}(?)", [name])[0][0]}
    return {grant["privilege"] for grant in grants if (grant["granted_to"], grant["grantee_name"]) in active}
