"""A project with one `files` source, synced in this process."""

import json

from support.warehouse import Warehouse, Warnings
from tapgate.project.project import read_project


class FilesProject(Warehouse):
    """Its one stream is `t`, and reads the folder `in`."""

    def __init__(self, folder):
        super().__init__(folder)
        (self.folder / "in").mkdir()
        self.stream = {"path": "in/*"}
        self.heard = []

    def write(self, name, content, mode="wb"):
        (self.folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.folder / "in" / name).open(mode) as file:
            file.write(content if isinstance(content, bytes) else content.encode(errors="surrogateescape"))
        return self.folder / "in" / name

    def source(self, **settings):
        kind = {} if "tap" in settings else {"files": {"t": self.stream}}
        text = {"destinations": {"w": {"url": "duckdb:///w.duckdb"}}, "sources": {"raw": kind | settings}}
        (self.folder / "tapgate.yaml").write_text(json.dumps(text, indent=1))
        return read_project(self.folder / "tapgate.yaml").source("raw")

    def sync(self, full_refresh=False, **settings):
        """Returns what the run's error says, if it has one."""
        warnings = Warnings()
        self.report = self.source(**settings).sync(self.destination, warnings, full_refresh=full_refresh)
        self.heard = warnings.heard
        assert all(stream.balanced for stream in self.report.streams.values())
        return self.report.error and str(self.report.error)

    def placed(self, columns):
        """Each row's file and line, and those columns, in order of arrival."""
        return self.rows(f"select _sdc_source_file, _sdc_source_lineno, {columns} from t order by _tapgate_sequence")

    def types(self):
        found = self.rows("select column_name, column_type from (describe t)")
        return {name: type_ for name, type_ in found if not name.startswith("_")}
