"""What the planner makes of a routed table, whose streams complete their scopes one by one."""

from tapgate.core.load import NO_ROWS
from tapgate.core.scopes import WholeStream
from tapgate.core.stored import Activation, Member, Table
from tapgate.core.table_ops import Append, DeleteWhere, Evolve, Swap
from tapgate.pipeline.planner import StagedTable, WriteMode, plan_writes

ROUTED = Table("t", "t", members={"a": Member(), "b": Member()})


def planned(*completed):
    return plan_writes(ROUTED, StagedTable(NO_ROWS, [], completed), WriteMode(rebuild=True))


def test_nothing_is_removed_without_a_completed_scope():
    assert planned() == [Evolve(), Append()]


def test_a_table_is_rebuilt_only_when_all_its_streams_are_complete():
    assert planned(("a", WholeStream()))[:3] == [Evolve(), Swap("a"), Append()]
    assert planned(("a", WholeStream()), ("b", WholeStream()))[:3] == [Evolve(rebuild=True), Swap(), Append()]


def test_an_activation_touches_only_its_own_stream():
    ops = planned(("b", Activation(2, since=10)))[2:]
    assert {op.where.stream for op in ops} == {"b"}
    assert [op.where.outdated_by for op in ops if isinstance(op, DeleteWhere)] == [Activation(2, since=10)]
