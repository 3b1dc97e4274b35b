from datetime import UTC, datetime

from tapgate.core.bad_records import BadRecordFilter
from tapgate.pipeline import stored
from tapgate.pipeline.contract_failures import records_of, standing_failures

SCHEMA = 'SCHEMA t ["id"] {"id":{"type":"integer"},"n":{"type":"integer","maximum":9}}\n'
STRICT = {"contract": {"types": "freeze-and-discard", "rules": "freeze-and-discard", "max_bad": 0}}


def test_a_failure_holds_until_its_records_are_dismissed(dataset):
    destination = dataset.destination
    dataset.load(SCHEMA + 'RECORD t {"id":1,"n":1}\noops', contract="freeze-and-discard")
    assert dataset.load(SCHEMA + 'RECORD t {"id":2,"n":"x"}\nRECORD t {"id":3,"n":10}', **STRICT).exit == 3
    needed = [records_of(failure) for failure in standing_failures(destination, "raw")]
    assert destination.expire_bad_records("raw", datetime.now(UTC), needed) == 1

    stored.dismiss(destination, "raw", BadRecordFilter(reasons=["types"]), dry_run=False)
    assert dataset.load(SCHEMA, **STRICT).exit == 3
    assert dataset.column("select status from bad order by key") == ["dismissed", "kept"]
    dataset.replay()
    assert dataset.load(SCHEMA, **STRICT).exit == 0
    assert dataset.column("select id from t order by id") == [1, 3]
