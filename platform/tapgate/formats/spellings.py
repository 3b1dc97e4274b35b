"""Gives a field the name that it is known by, however a file spells it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable

_GAP = re.compile(r"[\s_.-]+")
_GAP_WITHOUT_MEANING = re.compile(r"(?<=\D) |(?<=\d) (?!\d)")


def loose_name(name: str) -> str:
    """Give the same for `Order ID`, `order_id` and `orderId`, but not for `_id` and `id`, or `q1.1` and `q11`."""
    spelt = _GAP.sub(" ", unicodedata.normalize("NFC", name).casefold().strip())
    return _GAP_WITHOUT_MEANING.sub("", spelt)


class FieldNames:
    def __init__(self, known: Iterable[str]) -> None:
        self.known: set[str] = set()
        self._by_spelling: dict[str, list[str]] = {}
        for name in known:
            self._learn(name)

    def respell(self, names: Collection[str]) -> dict[str, str]:
        """Map those of one record's names that stand for a known one to it, and learn the others.

        Two fields of a record never get one name, and a name that fits two known ones gets neither.
        """
        if self.known.issuperset(names):
            return {}
        spellings = Counter(map(loose_name, names))
        respelt = {}
        for name in names:
            if name in self.known:
                continue
            alike = self._by_spelling.get(loose_name(name), [])
            if len(alike) == 1 and spellings[loose_name(name)] == 1:
                respelt[name] = alike[0]
            else:
                self._learn(name)
        return respelt

    def _learn(self, name: str) -> None:
        if name not in self.known:
            self.known.add(name)
            self._by_spelling.setdefault(loose_name(name), []).append(name)
