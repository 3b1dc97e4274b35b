"""A stream's XML files as rows."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from tapgate.formats.text import BadRow, Row, UnreadableFile
from tapgate.formats.xml.records import XmlRecords, XmlRow

_PARSERS_WORDS = re.compile(r"(?s) \(.*\)")
_OF_STRUCTURE = re.compile(
    r" \((?:Opening and ending tag|Premature end|Extra content|Start tag expected|XML or text declaration"
    r"|Element '[^']*'(?:, attribute '[^']*')?: (?:This element|Missing child|The attribute))"
)


class XmlFormat:
    def __init__(self, xsd: Path | None, record_path: str | None) -> None:
        """Read the XSD, if there is one, or raise `ConfigError`."""
        self._records = XmlRecords(xsd, record_path, numbers="decimal")  # an amount never passes through a double
        self.schema = self._records.json_schema()

    def rows(self, data: IO[bytes], warn: Callable[[str], None] | None = None) -> Iterator[Row | BadRow]:
        """Yield a document's records. `UnreadableFile` may come after some of them."""
        data.seek(0)
        self._records.zones_dropped.clear()
        try:
            for row in self._records.read(data):
                if isinstance(row, XmlRow):
                    yield Row(row.line, row.line, row.record)
                else:
                    yield BadRow(row.line, row.line, f"{row.path} is not valid", row.xml, row.cause)
        except UnreadableFile as error:
            raise UnreadableFile(_PARSERS_WORDS.sub(_without_values, str(error))) from None
        if warn:
            for name, count in self._records.zones_dropped.items():
                warn(f"{count:,} date{'' if count == 1 else 's'} in `{name}` lost a time zone. The day is as written.")
            for name in sorted(self._records.stand_ins):
                warn(f"its `{name}` elements are not loaded. Give them a stream with that name in its `record_path`.")


def _without_values(words: re.Match[str]) -> str:
    """Keep of the parser's words only what cannot quote a value."""
    if _OF_STRUCTURE.match(words[0]):
        return words[0]
    element = re.match(r" \(Element '[^']*'", words[0])
    return f"{element[0]})" if element else ""
