"""What a stream has gathered and not yet committed."""

from collections import Counter
from dataclasses import dataclass, field

from tapgate.core.report import SAMPLES, Breach, Sample
from tapgate.core.stored import Table
from tapgate.pipeline.staging import StagedBatch


def add_samples(samples: dict[Breach, list[Sample]], later: dict[Breach, list[Sample]]) -> None:
    for breach, more in later.items():
        samples[breach] = [*samples.get(breach, ()), *more][:SAMPLES]


@dataclass
class Pending:
    table: Table | None = None  # None while nothing has been gathered
    rows: list[StagedBatch] = field(default_factory=list)
    bad_records: list[StagedBatch] = field(default_factory=list)
    read: int = 0
    kept_aside: int = 0
    trimmed: int = 0
    breaches: Counter[Breach] = field(default_factory=Counter)
    samples: dict[Breach, list[Sample]] = field(default_factory=dict)
    has_deletes: bool = False
    keyed_from: int | None = None

    def absorb(self, later: "Pending") -> None:
        self.table = later.table
        self.rows += later.rows
        self.bad_records += later.bad_records
        self.read += later.read
        self.kept_aside += later.kept_aside
        self.trimmed += later.trimmed
        self.breaches.update(later.breaches)
        add_samples(self.samples, later.samples)
        self.has_deletes |= later.has_deletes
        self.keyed_from = self.keyed_from or later.keyed_from
