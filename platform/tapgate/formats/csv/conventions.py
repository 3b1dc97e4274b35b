"""Settles what `1,234` and `03/04/2024` mean in a file, from the cells that can be read in only one way."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tapgate.formats.csv.cells import PLAIN_NUMBER, CellType, Readings, date_readings, is_iso_date, number_readings
from tapgate.formats.text import Row, UnreadableFile

_SETTINGS: dict[CellType, str] = {"number": "decimal_mark", "decimal text": "decimal_mark", "date": "date_order"}


class _Doubt(NamedTuple):
    line: int
    text: str
    readings: Readings


def settle_conventions(
    rows: Iterable[Row], types: Mapping[str, CellType], given: Mapping[str, str | None], delimiter: str
) -> dict[str, str | None]:
    """Find the convention of each column that needs one, or raise `UnreadableFile`. `given` has the user's."""
    settings = {name: _SETTINGS[type_] for name, type_ in types.items() if type_ in _SETTINGS}
    conventions = {name: given[setting] for name, setting in settings.items()}
    unsettled = {name: setting for name, setting in settings.items() if conventions[name] is None}
    if not unsettled:
        return conventions
    proven: defaultdict[str, set[str]] = defaultdict(set)
    doubts: dict[str, _Doubt] = {}
    for row in rows:
        for name, setting in unsettled.items():
            text = row.record.get(name, "").strip()
            if not text or text.isdigit() or (setting == "date_order" and is_iso_date(text)):
                continue
            if text[-4:-3] != "." and "." in proven[name] and PLAIN_NUMBER.fullmatch(text):
                continue  # the usual case, which has nothing new to say
            readings = date_readings(text) if setting == "date_order" else number_readings(text)
            if len(readings) == 1:
                proven[name].update(readings)
            elif len(set(readings.values())) > 1 and (name not in doubts or "," in text):
                doubts[name] = _Doubt(row.line, text, readings)
    for name, doubt in doubts.items():
        evidence = proven[name] or {
            reading for other in unsettled for reading in proven[other] if reading in doubt.readings
        }
        if not evidence and delimiter != ";" and PLAIN_NUMBER.fullmatch(doubt.text):
            evidence = {"."}  # nothing suggests that 1.234 is anything but itself
        if len(evidence) != 1:
            choices = " or ".join(f'"{reading}"' for reading in doubt.readings)
            raise UnreadableFile(
                f"line {doubt.line}: the value in column `{name}` has two meanings. "
                f"Set the stream's `{unsettled[name]}` to {choices}"
            )
        (conventions[name],) = evidence
    return conventions
