import threading
from unittest import mock

import pyarrow as pa
import pytest

from support.warehouse import messages
from tapgate.core.errors import SourceError
from tapgate.core.events import ChangeBatch
from tapgate.pipeline import buffer as buffer_module
from tapgate.pipeline.buffer import Buffer


@pytest.fixture
def files(monkeypatch):
    made, make = [], buffer_module.tempfile.TemporaryFile
    monkeypatch.setattr(buffer_module, "MEMORY_BYTES", 300)
    monkeypatch.setattr(buffer_module, "_SEGMENT_BYTES", 300)
    monkeypatch.setattr(buffer_module.tempfile, "TemporaryFile", lambda **how: made.append(make(**how)) or made[-1])
    return made


@pytest.mark.parametrize("may_spill", [True, False])
def test_it_is_bounded_keeps_order_and_gives_an_error_in_its_turn(files, may_spill):
    batches = [ChangeBatch.of("t", pa.record_batch({"n": [n] * 12})) for n in range(40)]  # of 96 bytes
    taken, given, changed = [], [], threading.Condition()

    def source():
        for batch in batches:
            with changed:
                taken.append(batch)
                changed.notify()
            yield batch
        raise SourceError("the end")

    buffer = Buffer(source(), 1000, may_spill)
    with pytest.raises(SourceError):
        for batch in buffer:
            given.append(batch)
            if len(given) % 7 == 0:
                with buffer.committing(), changed:
                    assert changed.wait_for(lambda: len(taken) >= min(len(given) + 11, 40), 60)
            assert len(taken) - len(given) <= 11
    assert given == batches
    assert bool(files) == may_spill
    assert all(file.closed for file in files)


def test_the_source_is_read_during_a_commit_and_nothing_of_that_is_acknowledged(warehouse):
    is_read, commit, states = threading.Event(), warehouse.destination.commit, []

    def source():
        yield messages('RECORD t {"id":1}\nSTATE 1')
        yield messages('RECORD t {"id":2}\nSTATE 2')
        is_read.set()

    def slow(load):
        assert is_read.wait(60)
        states.append((load.state, load.tallies["t"].read if load.tallies else 0))
        return commit(load)

    with mock.patch.object(warehouse.destination, "commit", slow):
        warehouse.run(source(), checkpoint={"rows": 1})
    assert states[:2] == [("1", 1), ("2", 1)]
    assert warehouse.column("select id from t") == [1, 2]
