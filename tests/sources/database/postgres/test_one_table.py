"""One log-based table is added or refreshed, while the others keep their place."""


def test_the_others_go_on_from_their_positions(db, replica):
    for name in "abc":
        db.execute(f"create table {name} (id int primary key, v int); insert into {name} values (1, 0), (2, 0)")
    replica.follow("a", "b")
    db.execute("delete from a where id = 1; delete from b where id = 1; update b set v = 1")

    report = replica.sync(streams=["public-a"], full_refresh=True)
    assert {id: stream.read for id, stream in report.streams.items()} == {"public-a": 1, "public-b": 2}
    assert replica.rows("select id from db.public_a") == [(2,)]
    assert replica.rows("select id, _sdc_deleted_at is null from db.public_b order by id") == [(1, False), (2, True)]

    db.execute("update a set v = 2")
    report = replica.follow("a", "b", "c")
    assert {id: stream.read for id, stream in report.streams.items()} == {"public-a": 1, "public-b": 0, "public-c": 2}
    assert [replica.live(f"public_{name}") for name in "abc"] == [[(2, 2)], [(2, 1)], [(1, 0), (2, 0)]]
