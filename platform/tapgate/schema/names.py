"""Source names to destination names."""

import hashlib
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import count

OUR_PREFIX = "_tapgate"


@dataclass(frozen=True)
class Naming:
    """What a destination allows in a name."""

    max_bytes: int = 255
    ascii_only: bool = False
    reserved: frozenset[str] = frozenset()
    banned_prefixes: tuple[str, ...] = ()

    def normal(self, source: str) -> str:
        """Return the name in snake_case. It may be empty or too long."""
        source = unicodedata.normalize("NFC", source)
        if self.ascii_only:
            source = "".join(char for char in unicodedata.normalize("NFKD", source) if not _is_mark(char))
        name = ""
        gap = False
        for index, char in enumerate(source):
            usable = char == "_" or char.isalnum() or (_is_mark(char) and bool(name))
            if not usable or (self.ascii_only and not char.isascii()):
                gap = True
                continue
            if (gap or _starts_word(source, index)) and name and "_" not in (name[-1], char):
                name += "_"
            name += char.lower()
            gap = False
        return f"_{name}" if name[:1].isdigit() else name

    def distinct(self, source: str, taken: Collection[str], suffix: str = "") -> str:
        """Return a free name: the normal form if it can be used, else that with a digest of the source name."""
        name = self.normal(source) + suffix
        is_banned = name.startswith((OUR_PREFIX, *self.banned_prefixes))
        is_free = name not in taken and name not in self.reserved
        if name and is_free and not is_banned and len(name.encode()) <= self.max_bytes:
            return name
        stem = name.lstrip("_") if is_banned else name or "unnamed"
        stem = stem.encode()[: self.max_bytes - 7].decode(errors="ignore")
        digests = (hashlib.sha256(f"{turn}:{source!a}".encode()).hexdigest()[:6] for turn in count())
        return next(name for digest in digests if (name := f"{stem}_{digest}") not in taken)

    def assign(self, sources: Iterable[str], taken: Collection[str] = ()) -> dict[str, str]:
        """Give distinct names for several at once. One already in normal form keeps it, whatever their order."""
        used = set(taken)
        names = {}
        for source in sorted(sources, key=lambda source: (self.normal(source) != source, source)):
            names[source] = self.distinct(source, used)
            used.add(names[source])
        return names


def _is_mark(char: str) -> bool:
    return unicodedata.category(char).startswith("M")


def _starts_word(text: str, index: int) -> bool:
    if index == 0 or not text[index].isupper():
        return False
    before, after = text[index - 1], text[index + 1 : index + 2]
    return before.islower() or before.isdigit() or (before.isupper() and after.islower())
