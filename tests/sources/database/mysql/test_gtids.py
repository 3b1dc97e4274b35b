import random

from tapgate.sources.database.mysql.binlog.gtids import Gtid, GtidSet

SERVER = "3e11fa47-71ca-11e1-9e33-c80aa9429562"
ALL = [Gtid(source, number) for source in (SERVER, f"{SERVER}:tag") for number in range(1, 9)]


def test_sets_of_gtids_act_as_sets_and_are_read_as_they_are_written():
    chance = random.Random(1)
    for _ in range(200):
        plain = [chance.sample(ALL, chance.randrange(len(ALL))) for _ in range(2)]
        one, other = GtidSet(), GtidSet()
        for gtids, added in zip((one, other), plain, strict=True):
            for gtid in added:
                gtids.add(gtid)
        first, second = map(set, plain)
        for found, wanted in ((one | other, first | second), (one - other, first - second)):
            assert {gtid for gtid in ALL if gtid in GtidSet(str(found))} == wanted
        assert (one <= other) == (first <= second)


def test_a_set_is_taken_back_to_before_some_transactions():
    assert str(GtidSet(f"{SERVER}:1-9").before([Gtid(SERVER, 7), Gtid(SERVER, 9)])) == f"{SERVER}:1-6:8"
    assert str(GtidSet("[0-1-9,0-2-12,7-1-3]").before([Gtid("0-2", 11), Gtid("7-1", 1)])) == "0-1-9,0-2-10"
