"""What `tapgate check` and `tapgate status` ask of a destination."""

import secrets

import psycopg
import pytest

from support.servers.postgres import PASSWORD
from tapgate.destinations import open_destination
from tapgate.destinations.address import Address

ROWS = 'SCHEMA t ["id"] {"id":{"type":"integer"}}\nRECORD t {"id":1}\nRECORD t {"id":2}\nSCHEMA u [] {"v":{}}'


def failures(destination):
    return [finding for finding in destination.check("raw") if finding.status == "failed"]


def test_a_check_changes_nothing_and_live_rows_are_counted_at_once(dataset):
    assert not failures(dataset.destination)
    stored = dataset.destination.read_source("raw")
    assert (stored.revision, stored.owners) == (0, {})
    dataset.load(ROWS)
    assert not failures(dataset.destination)
    dataset.load(f'{ROWS}\nRECORD t {{"id":2,"_sdc_deleted_at":"2025-01-01T00:00:00Z"}}')
    tables = dataset.destination.read_source("raw").tables
    assert dataset.destination.count_live_rows([tables["u"], tables["t"]]) == {"t": 1, "u": 0}


@pytest.mark.parametrize("dataset", ["postgres"], indirect=True)
def test_the_sql_for_postgres_gives_all_that_a_load_needs(dataset):
    server, name = dataset.backend.server, f"Loader {secrets.token_hex(4)}"
    database = f"test_{secrets.token_hex(4)}"

    def mend(on):
        found = failures(dataset.destination)
        with psycopg.connect(server.url(*on), autocommit=True) as admin:
            for statement in (sql for finding in found for sql in finding.sql):
                admin.execute(statement)
        return [finding.subject.split()[0] for finding in found]

    def log_in(user):
        url = server.url(database, user.replace(" ", "%20"))
        dataset.destination = open_destination(Address(url, "raw", dataset.folder))

    with psycopg.connect(server.url(), autocommit=True) as admin:
        admin.execute(f"create database {database}")
        admin.execute(f"revoke all on database {database} from public")
        for user in (name, f"{name} 2"):
            admin.execute(f"create user \"{user}\" password '{PASSWORD}'")
        admin.execute(f'alter user "{name}" set default_transaction_read_only = on')
        admin.execute(f'grant connect, temporary on database {database} to "{name} 2"')
    log_in(name)
    assert mend([]) == ["the"]
    assert mend([database]) == ["transactions", "TEMPORARY", "creating"]
    assert not failures(dataset.destination) and dataset.load(ROWS).exit == 0
    log_in(f"{name} 2")
    assert mend([database]) == ["USAGE", "CREATE", "owning"]
    assert dataset.load(ROWS.replace(":1}", ":3}")).exit == 0
    assert dataset.column("select id from t order by id") == [1, 2, 3]


@pytest.mark.parametrize("dataset", ["snowflake"], indirect=True)
def test_snowflake_is_asked_for_the_grants_of_the_sessions_roles(dataset):
    fake = dataset.backend.fake or pytest.skip("a real account's grants are not ours to choose")
    grants = "('USAGE', 'ROLE', 'LOADER'), ('CREATE TABLE', 'ROLE', 'OTHER')"
    dataset.load(ROWS)
    fake.answers["SHOW GRANTS"] = f'SELECT * FROM (VALUES {grants}) AS g ("privilege", "granted_to", "grantee_name")'
    schema = f'"DB"."{dataset.destination.dataset.upper()}"'
    assert [found.sql for found in failures(dataset.destination)] == [
        (f'GRANT CREATE TABLE ON SCHEMA {schema} TO ROLE "LOADER"',)
    ]
