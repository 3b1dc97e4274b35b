"""Loading Singer messages in this process, and reading back what was stored."""

import io
import json
from contextlib import chdir
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby
from pathlib import Path
from textwrap import dedent

import duckdb
import pyarrow as pa

from tapgate.cli.terminal import summary
from tapgate.core.bad_records import BadRecordFilter
from tapgate.core.errors import TapgateError
from tapgate.core.events import MESSAGE, SCHEMA_ID, ChangeBatch
from tapgate.core.report import Observer, RunReport
from tapgate.destinations import open_destination
from tapgate.destinations.address import Address
from tapgate.destinations.scratch import attached
from tapgate.formats.tokens import split_records, tokens_of
from tapgate.pipeline.plan import RunPlan, SelectedStreams
from tapgate.pipeline.replay import replay
from tapgate.pipeline.run import Run
from tapgate.pipeline.target import load_messages
from tapgate.project.target_config import target_for
from tapgate.sources.singer.reader import MessageReader

DATA = Path(__file__).parents[1] / "data"
PUBLIC = Path(__file__).parents[3] / "shared" / "public"
OURS = ("_tapgate", "_sdc")


def _split_json(text):
    end = json.JSONDecoder().raw_decode(text)[1]
    return text[:end], text[end:].strip()


def expand(line):
    """`SCHEMA stream keys properties [more]`, `RECORD stream record [more]`, `STATE value`, `ACTIVATE stream n`."""
    kind, _, rest = line.partition(" ")
    stream, _, body = rest.partition(" ")
    if kind == "SCHEMA":
        keys, properties = _split_json(body)
        properties, more = _split_json(properties)
        schema = f'{{"type":"object","properties":{properties}{"," + more[1:-1] if more else ""}}}'
        return f'{{"type":"SCHEMA","stream":"{stream}","key_properties":{keys},"schema":{schema}}}'
    if kind == "RECORD":
        record, more = _split_json(body)
        return f'{{"type":"RECORD","stream":"{stream}","record":{record}{"," + more[1:-1] if more else ""}}}'
    if kind == "STATE":
        return f'{{"type":"STATE","value":{rest}}}'
    if kind == "ACTIVATE":
        return f'{{"type":"ACTIVATE_VERSION","stream":"{stream}","version":{body}}}'
    return line


def messages(shorthand):
    """A last line that ends in <CUT> gets no newline."""
    lines = [expand(line.lstrip(" ")) for line in shorthand.strip("\n ").split("\n")]
    return ("\n".join(lines) + "\n").removesuffix("<CUT>\n").encode()


def batch_of(stream, records, schema_id=None, message=None):
    """As Kafka sends them: each record may name its schema and its message."""
    meta = {SCHEMA_ID: pa.array(schema_id, pa.int64())} if schema_id else {}
    meta |= {MESSAGE: tokens_of(message)} if message else {}
    return ChangeBatch(stream, len(records), *split_records(records), meta)


class Warnings(Observer):
    def __init__(self):
        self.heard = []

    def warning(self, message):
        self.heard.append(message)


@dataclass
class Outcome:
    report: RunReport | None
    exit: int
    said: str
    states: list


class Warehouse:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.path = self.folder / "w.duckdb"
        self.destination = open_destination(Address("duckdb:///w.duckdb", "raw", self.folder))

    def settings(self, **config):
        file = self.folder / "config.json"
        file.write_text(json.dumps(config))
        with chdir(self.folder):
            return target_for("duckdb:///w.duckdb", "raw", None, file).settings

    def agree(self, text):
        (self.folder / "contracts").mkdir(exist_ok=True)
        (self.folder / "contracts" / "raw.yaml").write_text(dedent(text))

    def replay(self, which=None, dry_run=False, **config):
        plan = RunPlan("raw", self.destination, self.settings(**config), Warnings(), folder=self.folder)
        report = replay(plan, which or BadRecordFilter(), dry_run)
        for each in report.streams.values():
            assert each.tried == each.replayed + each.trimmed + each.superseded + each.refused + each.left.total()
        return report

    def load(self, given, source="raw", is_piped=False, **config):
        """`given` is shorthand, bytes or an open file. Unless it `is_piped`, the tap is known to have ended well."""
        given = messages(given) if isinstance(given, str) else given
        given = io.BytesIO(given) if isinstance(given, bytes) else given
        warnings, states = Warnings(), []
        try:
            settings = self.settings(**config)
            report = load_messages(given, self.destination, source, settings, warnings, states.append, not is_piped)
        except TapgateError as error:
            return Outcome(None, error.exit_code, str(error), [])
        said = "\n".join([*warnings.heard, summary(report, "w", "raw"), str(report.error or "")])
        assert all(stream.balanced for stream in report.streams.values()), said
        return Outcome(report, report.error.exit_code if report.error else 0, said, list(map(json.loads, states)))

    def run(self, given, selected_streams=None, **config):
        """For input that is more than lines: `given` has events, and lines as bytes."""
        selected = selected_streams or SelectedStreams()
        plan = RunPlan("raw", self.destination, self.settings(**config), Warnings(), selected, self.folder)
        report = Run(plan, self.destination.read_source("raw")).execute(_events(given, plan), lambda _: None)
        assert all(stream.balanced for stream in report.streams.values())
        return report

    def forget_copy(self):
        """Queries read the file itself."""

    def database(self):
        return attached(str(self.path), "(READ_ONLY)")

    def rows(self, sql):
        """Also `TABLES`, `COLUMNS t` and `VALUES t` (each row's values as text), all sorted. `bad` is a view."""
        with self.database() as db:
            db.execute("set TimeZone = 'UTC'; set schema = 'raw'")
            db.execute("create temp view bad as from raw._tapgate_bad_records")
            kind, _, table = sql.partition(" ")
            if kind == "TABLES":
                found = db.execute("select table_name from duckdb_tables() where schema_name = 'raw'").fetchall()
                return sorted(name for (name,) in found if not name.startswith(OURS))
            if kind in ("COLUMNS", "VALUES"):
                names = sorted(row[0] for row in db.execute(f"describe {table}").fetchall())
                names = [name for name in names if not name.startswith(OURS)]
                if kind == "COLUMNS":
                    return names
                found = db.execute(f"""select {", ".join(f'"{name}"::varchar' for name in names)} from {table}""")
                return sorted(sorted(value for value in row if value is not None) for row in found.fetchall())
            return json.loads(json.dumps(db.execute(sql).fetchall(), default=_as_text))

    def column(self, sql):
        return [value for (value,) in self.rows(sql)]

    def execute(self, sql):
        with duckdb.connect(self.path) as db:
            db.execute(sql)


def _events(given, plan):
    for is_text, some in groupby(given, lambda part: isinstance(part, bytes)):
        read = MessageReader(plan.settings, plan.folder, plan.observer).events if is_text else iter
        yield from read(some)


def _as_text(value):
    if not isinstance(value, Decimal):
        return str(value)
    text = format(value, "f")
    return text.rstrip("0").rstrip(".") if "." in text else text
