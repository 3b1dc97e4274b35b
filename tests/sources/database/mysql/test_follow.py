"""`--follow` on the binlog."""

from support.following import followed


def test_the_binlog_is_followed_through_a_rotation_a_new_column_and_a_truncation(shop):
    shop.follow()
    readers = "SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'"

    def is_equal(columns="id, v"):
        return lambda: shop.loaded(columns) == shop.run(f"SELECT {columns} FROM t ORDER BY id")

    with followed(shop.source) as follower:
        reader = max(shop.run(readers))
        for change in ("INSERT INTO t VALUES (4, 'd')", "FLUSH BINARY LOGS; DELETE FROM t WHERE id = 1"):
            shop.run(change)
            follower.until(is_equal())
        assert max(shop.run(readers)) == reader
        for change in (
            "ALTER TABLE t ADD n int DEFAULT 7; ALTER TABLE t ALTER n DROP DEFAULT; INSERT INTO t VALUES (5, 'e', 5)",
            "TRUNCATE t; INSERT INTO t VALUES (6, 'f', 6)",
        ):
            shop.run(change)
            follower.until(is_equal("id, v, n"))
    assert follower.report.error is None
