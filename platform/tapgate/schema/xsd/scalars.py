"""XSD's simple types as leaves, and their text as JSON values."""

import base64
import math
import re
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

from tapgate.schema import types as t
from tapgate.schema.avro.scalars import ZONED_DATE
from tapgate.schema.description import Leaf, integer_leaf, whole_digits
from tapgate.schema.scalars import MISFIT, read_timestamp, spelt_time
from tapgate.schema.values import Number, excerpt

XS = "{http://www.w3.org/2001/XMLSchema}"
SPACE = " \t\r\n"
_PRIMITIVES = {
    "boolean": Leaf(t.Boolean()),
    "float": Leaf(t.Double(), narrow=True, binary_float=True),
    "double": Leaf(t.Double(), binary_float=True),
    "date": Leaf(t.Date()),
    "time": Leaf(t.Time()),
    "dateTime": Leaf(t.Timestamp()),
    "hexBinary": Leaf(t.Text(), encoding="base64", spelling="hex"),
    "base64Binary": Leaf(t.Text(), encoding="base64"),
}
_NUMBER = re.compile(r"(?:\+|(-))?(?=\.?\d)0*(\d*)(?:\.(\d*))?([eE][+-]?\d+)?", re.ASCII)
_INTEGER = re.compile(r"[+-]?\d{1,1000}", re.ASCII)
_END_OF_DAY = re.compile(r"(\d{4}-\d\d-\d\d)T24:00:00(?:\.0+)?(?![.\d])", re.ASCII)
_FRACTION = re.compile(r"\.\d+", re.ASCII)
_SPACES = re.compile(f"[{SPACE}]+")
_AS_SPACE = str.maketrans("\t\r\n", "   ")
_NOT_FINITE = {"INF": "Infinity", "+INF": "Infinity", "-INF": "-Infinity", "NaN": "NaN"}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def simple_leaf(simple: Any, name: str, exact: bool, roomy: bool) -> Leaf:
    """Describe a simple type.

    `exact` keeps a plain decimal from becoming a double; `roomy` sizes decimals for every valid value.
    """
    lineage = list(_lineage(simple))
    built_in = {
        ancestor.name.removeprefix(XS) for ancestor in lineage if ancestor.name and ancestor.name.startswith(XS)
    }
    facets: dict[str, Any] = {}
    for ancestor in reversed(lineage):
        facets |= {key.removeprefix(XS): facet for key, facet in getattr(ancestor, "facets", {}).items() if key}
    if primitive := built_in & _PRIMITIVES.keys():
        return _PRIMITIVES[primitive.pop()]
    if "decimal" in built_in:
        limits = {key: getattr(facet, "value", None) for key, facet in facets.items()}
        return _decimal_leaf(limits | ({"fractionDigits": 0} if "integer" in built_in else {}), exact, roomy)
    spelling = getattr(simple, "white_space", None) or "preserve"
    symbols = tuple(dict.fromkeys(facets["enumeration"].enumeration)) if "enumeration" in facets else ()
    if "string" in built_in and symbols and all(symbols):
        named = next(ancestor for ancestor in lineage if f"{XS}enumeration" in ancestor.facets)
        return Leaf(t.Text(), symbols=symbols, spelling=spelling, name=named.local_name or name, doc=doc_of(simple))
    return Leaf(t.Text(), spelling=spelling)


def doc_of(component: Any) -> str | None:
    if component.annotation is None or (component.name or "").startswith(XS):
        return None
    texts = ("".join(paragraph.itertext()).strip() for paragraph in component.annotation.documentation)
    return "\n".join(line.strip() for text in texts for line in text.splitlines()) or None


def _lineage(simple: Any) -> Iterator[Any]:
    """Yield a type and those it derives from. End at a list or a union, which are text whatever they are made of."""
    while simple is not None:
        if simple.is_complex():
            simple = simple.content if simple.has_simple_content() else None
            continue
        yield simple
        simple = None if hasattr(simple, "item_type") or hasattr(simple, "member_types") else simple.base_type


def _decimal_leaf(limits: dict[str, Any], exact: bool, roomy: bool) -> Leaf:
    scale, total = limits.get("fractionDigits"), limits.get("totalDigits")
    if scale is None:
        if not exact:
            return Leaf(t.Double())
        if total and 2 * total <= t.MAX_PRECISION:
            return Leaf(t.Numeric(2 * total, total))
        return Leaf(t.Numeric(t.MAX_PRECISION, t.DEFAULT_SCALE))

    def steps(keyword: str, inward: Callable[[Fraction], int]) -> list[int]:
        return [] if limits.get(keyword) is None else [inward(Fraction(limits[keyword]) * 10**scale)]

    lows = steps("minInclusive", math.ceil) + steps("minExclusive", lambda bound: math.floor(bound) + 1)
    highs = steps("maxInclusive", math.floor) + steps("maxExclusive", lambda bound: math.ceil(bound) - 1)
    if scale == 0:
        widest = [10**total - 1] if total else []
        return integer_leaf(max(lows + [-bound for bound in widest], default=None), min(highs + widest, default=None))
    if lows and highs:
        return Leaf(t.Numeric(max(whole_digits(max(lows), min(highs)), total or 0, scale), scale))
    if total:
        # All of totalDigits may stand before the point. ISO 20022's sums, with 17 of 18 after it, depend on that.
        return Leaf(t.Numeric(total + scale if exact or roomy or 2 * scale > total else total, scale))
    return Leaf(t.Numeric(max(t.MAX_PRECISION, scale + 20), scale) if exact else t.Double())


def text_reader(leaf: Leaf) -> Callable[[str], Any]:
    """Return a function that gives the JSON value that XML text stands for, or raises ValueError."""
    match leaf.type:
        case t.Text() if not leaf.encoding:
            return {"collapse": _collapsed, "replace": _replaced}.get(leaf.spelling, str)
        case t.Text():
            return _checked(_hex if leaf.spelling == "hex" else _base64, leaf.spelling or "base64")
        case t.Integer() | t.Numeric(scale=0):
            return _checked(_integer, "an integer")
        case t.Double() | t.Numeric():
            return _checked(_number, "a number")
        case t.Boolean():
            return _checked(_BOOLEANS.__getitem__, "true, false, 1 or 0")
        case t.Date():
            return _checked(_date, "a date (YYYY-MM-DD)")
        case t.Time():
            return _checked(_utc_time, "a time (hh:mm:ss)")
    return _checked(_timestamp, "a date and time (YYYY-MM-DDThh:mm:ss)")


def _checked(read: Callable[[str], Any], wanted: str) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        try:
            return read(text.strip(SPACE))
        except (ValueError, KeyError, OverflowError):
            raise ValueError(f"{excerpt(text)} is not {wanted}") from None

    return checked


def _collapsed(text: str) -> str:
    return _SPACES.sub(" ", text).strip(" ")


def _replaced(text: str) -> str:
    return text.translate(_AS_SPACE)


def _hex(text: str) -> str:
    return base64.b64encode(bytes.fromhex(text)).decode()


def _base64(text: str) -> str:
    base64.b64decode(text := _SPACES.sub("", text), validate=True)
    return text


def _integer(text: str) -> int:
    if _INTEGER.fullmatch(text):
        return int(text)
    number = Decimal(_number(text).text)  # a decimal without fraction digits may still end in `.0`
    if not number.is_finite() or "e" in text.lower() or number != number.to_integral_value():
        raise ValueError
    return int(number)


def _number(text: str) -> Number:
    if not (found := _NUMBER.fullmatch(text)):
        return Number(_NOT_FINITE[text])
    sign, whole, fraction, exponent = found.groups("")
    return Number(f"{sign}{whole or 0}{'.' if fraction else ''}{fraction}{exponent}")


def _date(text: str) -> str:
    if not (found := ZONED_DATE.fullmatch(text)):
        raise ValueError
    date.fromisoformat(found[1])
    return text


def _timestamp(text: str) -> str:
    if "T24" in text and (found := _END_OF_DAY.match(text)):
        text = f"{date.fromisoformat(found[1]) + timedelta(1)}T00:00:00{text[found.end() :]}"
    if len(text) > 29:
        text = _FRACTION.sub(lambda fraction: fraction[0][:10], text)
    return text  # whoever stores it checks it, and once is enough


def _utc_time(text: str) -> str:
    """Return a time of day in UTC, with the fraction digits that it came with."""
    if (micros := read_timestamp(_timestamp(f"2000-01-02T{text}"))) is MISFIT:
        raise ValueError
    return (spelt_time(micros) or "")[11:19] + "".join(_FRACTION.findall(text))[:10]
