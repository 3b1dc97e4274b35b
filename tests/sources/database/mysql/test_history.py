"""`write: history` of a table that is followed in the binlog."""


def test_each_transaction_of_one_second_is_a_version_as_of_its_commit(shop):
    shop.follow(write="history", deletes="soft")
    (now,) = shop.run("SELECT UNIX_TIMESTAMP()")[0]
    shop.run(
        f"SET timestamp = {now + 100}; BEGIN; UPDATE t SET v = 'never seen' WHERE id = 1",
        f"SET timestamp = {now + 200}; UPDATE t SET v = 'x' WHERE id = 1; COMMIT",
        "UPDATE t SET v = 'y' WHERE id = 1; DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (1, 'y')",
    )
    shop.sync()
    times = ", ".join(f"epoch_us(_tapgate_valid_{end}) - {(now + 200) * 10**6}" for end in ("from", "to"))
    first, *logged = shop.folder.rows(f"select v, {times} from shop.shop_t where id = 1 order by 2")
    assert (first[0], first[2]) == ("a", 0)
    assert logged == [("x", 0, 1), ("y", 1, 2), ("y", 3, None)]
