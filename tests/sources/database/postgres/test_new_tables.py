"""Tables that come and go, under settings that name none of them."""

import secrets

import pytest

from support.harness import Folder
from support.servers.postgres import PASSWORD
from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.report import Observer
from tapgate.project.drift_review import review_catalog

pytestmark = pytest.mark.parametrize("build", ["postgres-18"])
MASKED = {"transforms": [{"field": "email", "type": "MASK-HIDDEN"}]}


def create(db, *tables, columns="id int primary key, v text"):
    for table in tables:
        db.execute(f"create table {table} ({columns}); insert into {table} values (1, 'one')")


def loaded(replica):
    return sorted(table.name for table in replica.destination.read_source("db").tables.values())


def test_a_new_table_is_followed_and_one_without_a_log_or_a_key_is_copied_whole(db, replica):
    create(db, "a")
    replica.configure(replication="log_based", select=["public-*", "!public-tmp_*"])
    replica.sync()
    create(db, "b", "tmp_c")
    create(db, "keyless", columns="id int, v text")
    db.execute("create view seen as table a")
    replica.sync()
    db.execute("update a set v = 'two'; update b set v = 'two'; update keyless set v = 'two'")
    replica.sync()
    assert loaded(replica) == ["public_a", "public_b", "public_keyless", "public_seen"]
    assert [replica.live(table) for table in loaded(replica)] == [[(1, "two")]] * 4
    assert replica.destination.read_source("db").facts.log_based == ("public-a", "public-b")
    assert replica.source.log_lag(replica.destination, None) is not None


def test_a_dropped_table_fails_one_sync_and_lets_the_slot_move_on_until_it_is_back(db, replica, slots):
    create(db, "a", "b")
    replica.configure(replication="log_based")
    replica.sync()
    db.execute("drop table b; insert into a values (2, 'two')")
    with pytest.raises(SourceError, match=r"public\.b is gone, as it was dropped"):
        replica.sync()
    replica.sync()
    assert (len(replica.live("public_a")), replica.live("public_b")) == (2, [(1, "one")])
    assert list(slots().values()) == [replica.state()["bookmarks"]["public-a"]["lsn"]]
    db.execute("create table b (id int primary key, v text); insert into b values (7, 'back')")
    replica.sync()
    assert replica.live("public_b") == [(7, "back")]


def test_a_table_that_may_no_longer_be_read_goes_on_failing(server, db, replica):
    create(db, "a", "b")
    user = f"reader_{secrets.token_hex(4)}"
    db.execute(f"create user {user} password '{PASSWORD}'; grant select on a, b to {user}")
    replica.url = server.url(db.info.dbname, user)
    replica.configure()
    replica.sync()
    db.execute(f"revoke select on b from {user}")
    for _ in range(2):
        with pytest.raises(SourceError, match="may not read it"):
            replica.sync()


@pytest.mark.parametrize("settings", [{"contract": {"tables": "freeze-and-discard"}}, {"on_drift": "pause"}])
def test_a_frozen_contract_or_a_pause_keeps_a_new_table_out(db, replica, settings):
    create(db, "a")
    replica.configure(**settings)
    replica.sync()
    create(db, "b")
    report = replica.sync()
    assert loaded(replica) == ["public_a"]
    if "contract" in settings:
        assert report.streams["public-b"].kept_aside == 1
    else:
        assert "tapgate discover db --accept" in replica.told.warnings[0]


def test_a_new_table_that_the_settings_do_not_fit_stops_no_other(db, replica):
    create(db, "a")
    replica.configure(keys=["id"])
    replica.sync()
    create(db, "b")
    create(db, "odd", columns="number int, v text")
    with pytest.raises(ConfigError, match=r"The new table public\.odd is not loaded.*`keys` names `id`"):
        replica.sync()
    assert loaded(replica) == ["public_a", "public_b"]


def test_a_glob_masks_a_new_table_and_one_that_is_renamed_out_of_it_is_not_loaded(db, replica):
    create(db, "pii_a", columns="id int primary key, email text")
    replica.configure(streams={"public-pii_*": MASKED})
    replica.sync()
    create(db, "pii_b", columns="id int primary key, email text")
    replica.sync()
    assert replica.live("public_pii_b") == [(1, "hidden")]
    db.execute("alter table pii_b rename to people; insert into pii_a values (2, 'two')")
    db.execute("create table empty_copy (like pii_a)")
    for _ in range(2):
        with pytest.raises((ConfigError, SourceError), match="would escape its masks"):
            replica.sync()
    assert loaded(replica) == ["public_pii_a", "public_pii_b"]
    assert replica.live("public_pii_a") == [(1, "hidden"), (2, "hidden")]


def test_the_next_drift_review_still_tells_of_all_that_has_changed(db, replica):
    create(db, "a")
    replica.sync()
    create(db, "b")
    db.execute("alter table a drop v")
    replica.sync()
    source, cached = replica.source, replica.source.known_catalog()
    review = review_catalog(source, replica.destination, source.discover(Observer()), cached, accept=False)
    assert {change.kind for change in review.finding.changes} == {"stream_added", "field_removed"}


def test_the_command_records_a_new_tables_asset_and_checks_and_takes_its_name(db, replica):
    import dagster as dg

    create(db, "a")
    replica.sync()
    create(db, "b")
    project = Folder(replica.path, starts_cold=False)
    project.run("sync")
    with project.instance() as instance:
        key = dg.AssetKey(["db", "public_b"])
        assert instance.get_latest_materialization_event(key)
        assert instance.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(key, "contract")).evaluation.passed
    create(db, "c")
    project.run("sync", "db/public-c")
    assert replica.live("public_c") == [(1, "one")]
