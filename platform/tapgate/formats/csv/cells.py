"""Reads a CSV cell as the type that its column is declared to have. What cannot be read stays as it was written."""

import re
from datetime import date
from typing import Any, Literal

from tapgate.schema.values import Number, parse_json

CellType = Literal["number", "decimal text", "boolean", "date", "time", "json"]

# A cell's possible values, by the convention that gives each: a decimal mark, or an order of day and month.
Readings = dict[str, str]

PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_NUMBER_SIGNS = str.maketrans("−０１２３４５６７８９．，－＋\u00a0\u202f\u2009’", "-0123456789.,-+   '")
_NUMBERS = {
    mark: re.compile(
        rf"(?P<whole>0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?P<gap>[{other} '])(?:[0-9]{{2,3}}(?P=gap))*[0-9]{{3}})?"
        rf"(?:[{mark}](?P<fraction>[0-9]+))?(?P<exponent>[eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}

ISO_DATE = re.compile(
    r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}:[0-9]{2}:[0-9]{2}(?:\.[0-9]+)?(?:Z|[-+][0-9:]{2,5})?)?"
)
is_iso_date = ISO_DATE.fullmatch
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {key: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for key in (name, name[:3])} | {"sept": 9}
_CLOCK = re.compile(
    r"(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2})(?:[.,](?P<fraction>[0-9]+))?)?"
    r"\s*(?P<half>[ap]m)?\s*(?P<zone>z|utc|gmt|[-+][0-9]{2}(?::?[0-9]{2})?)?",
    re.IGNORECASE,
)
_DATES = [
    re.compile(rf"{pattern}(?:(?:T|,?\s+)(?P<clock>.+))?")
    for pattern in (
        r"(?P<year>[0-9]{4})[-/.](?P<month>[0-9]{1,2})[-/.](?P<day>[0-9]{1,2})",
        r"(?P<first>[0-9]{1,2})[-/.](?P<second>[0-9]{1,2})[-/.](?P<year>[0-9]{4})",
        r"(?P<day>[0-9]{1,2})\.?[- ](?P<name>[A-Za-z]+)\.?,?[- ](?P<year>[0-9]{4})",
        r"(?P<name>[A-Za-z]+)\.? (?P<day>[0-9]{1,2})(?:st|nd|rd|th)?,? (?P<year>[0-9]{4})",
    )
]


def number_readings(text: str) -> Readings:
    """Read a cell as a JSON number under each decimal mark. A code such as `007` has no reading."""
    text = text.translate(_NUMBER_SIGNS)
    sign = "-"
    if text.startswith("(") and text.endswith(")"):
        text = text[1:-1]
    elif text.startswith("-"):
        text = text[1:]
    elif text.endswith("-"):
        text = text[:-1]
    else:
        sign, text = "", text.removeprefix("+")
    readings = {}
    for mark, pattern in _NUMBERS.items():
        if (found := pattern.fullmatch(text)) and (found["whole"] or found["fraction"]):
            whole = (found["whole"] or "0").replace(found["gap"] or " ", "")
            fraction = f".{found['fraction']}" if found["fraction"] else ""
            readings[mark] = f"{sign}{whole}{fraction}{found['exponent'] or ''}"
    return readings


def date_readings(text: str) -> Readings:
    """Read a cell as an ISO date, with its time if it has one, under `dmy` and `mdy`."""
    found = next(filter(None, (pattern.fullmatch(text) for pattern in _DATES)), None)
    if found is None:
        return {}
    parts = found.groupdict()
    clock = parts["clock"] and read_clock(parts["clock"])
    if parts["clock"] and not clock:
        return {}
    if "first" in parts:
        orders = {"dmy": (parts["second"], parts["first"]), "mdy": (parts["first"], parts["second"])}
    else:
        month = parts.get("month") or _MONTHS.get(parts["name"].lower(), 0)
        orders = dict.fromkeys(("dmy", "mdy"), (month, parts["day"]))
    readings = {}
    for order, (month, day) in orders.items():
        try:
            iso = date(int(parts["year"]), int(month), int(day)).isoformat()
        except ValueError:
            continue
        readings[order] = f"{iso}T{clock}" if clock else iso
    return readings


def read_clock(text: str) -> str | None:
    found = _CLOCK.fullmatch(text)
    if found is None:
        return None
    hour = int(found["hour"])
    if found["half"]:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + (12 if found["half"].lower() == "pm" else 0)
    fraction = f".{found['fraction']}" if found["fraction"] else ""
    zone = "Z" if (found["zone"] or "").isalpha() else found["zone"] or ""
    return f"{hour:02}:{found['minute']}:{found['second'] or '00'}{fraction}{zone}"


def read_cell(cell: str, type_: CellType, convention: str | None) -> Any:
    """Read a cell as its type. Without a `convention`, it is read only if all its readings agree."""
    text = cell.strip()
    if not text:
        return None
    match type_:
        case "number" | "decimal text":
            is_plain = convention != "," and PLAIN_NUMBER.fullmatch(text)
            number = text if is_plain else _choose(number_readings(text), convention)
            return cell if number is None else Number(number) if type_ == "number" else number
        case "date":
            return text if is_iso_date(text) else _choose(date_readings(text), convention) or cell
        case "time":
            return read_clock(text) or cell
        case "boolean":
            return {"true": True, "false": False}.get(text.lower(), cell)
        case "json":
            try:
                return parse_json(text) if text[0] in "[{" else cell
            except (ValueError, RecursionError):
                return cell


def _choose(readings: Readings, convention: str | None) -> str | None:
    if convention is not None:
        return readings.get(convention)
    values = set(readings.values())
    return values.pop() if len(values) == 1 else None
