"""Which tap process has which streams, and so which part of the state."""

from collections.abc import Collection, Iterator
from typing import Any, NoReturn

from tapgate.core.errors import ConfigError
from tapgate.schema.values import excerpt
from tapgate.singer.messages import bookmarks_of, without_bookmarks
from tapgate.singer.selection import Selection

_PARENT = "parent-tap-stream-id"
_NOT_A_POSITION = ("bookmarks", "currently_syncing")


def deal(selection: Selection, streams: Collection[str], processes: int) -> list[list[str]]:
    """The streams of each process, as even in number as those that belong together allow."""
    families = {id: frozenset([id]) for id in selection.catalog.streams}
    for bound in _bound_together(selection):
        family = frozenset[str]().union(*(families[id] for id in bound))
        families.update(dict.fromkeys(family, family))
    wanted = [[id for id in streams if id in family] for family in dict.fromkeys(families[id] for id in streams)]
    shares: list[list[str]] = [[] for _ in range(min(processes, len(wanted)))]
    for ids in sorted(wanted, key=len, reverse=True):
        min(shares, key=len).extend(ids)
    return shares


def _bound_together(selection: Selection) -> Iterator[Collection[str]]:
    catalog = selection.catalog
    yield [id for id, stream in selection.streams.items() if stream.replication == "log_based"]
    yield from catalog.aliases().values()  # a bookmark under such a name may be any one's
    for id, stream in catalog.streams.items():
        parent = stream.metadata().values.get(_PARENT)
        if isinstance(parent, str) and parent in catalog.streams:
            yield id, parent


class Shares:
    """Processes go by their number. Whatever shows that the tap's streams are not independent is refused."""

    def __init__(self, selection: Selection, shares: list[list[str]], start: Any, where: str) -> None:
        self._where = where
        self._start = start or {}
        if (bookmarks := bookmarks_of(start)) is None:
            self._refuse("the stored state is not kept by stream (under `bookmarks`)")
        self._owners = {id: number for number, ids in enumerate(shares) for id in ids}
        aliases = selection.catalog.aliases()
        for name, ids in aliases.items():
            for id in self._owners.keys() & ids:
                self._owners.setdefault(name, self._owners[id])
        self._known = {*selection.catalog.streams, *aliases}
        self._rules_out = selection.rules_out
        self._first = bookmarks
        self._merged = dict(bookmarks)

    def state_for(self, process: int, state: Any) -> Any:
        """Without the others' bookmarks: a child stream that went by its parent's would skip what it has not read."""
        bookmarks = bookmarks_of(state)
        if not bookmarks:
            return state
        names = [*bookmarks, *self._owners]  # `currently_syncing` may name a stream that has no bookmark
        return without_bookmarks(state, {name for name in names if self._bookmark_owner(name) not in (None, process)})

    def is_anothers(self, process: int, stream: str) -> bool:
        return self._owners.get(stream, process) != process

    def check_sender(self, process: int, stream: str) -> None:
        """A stream that the catalog lacks belongs to the first process that sends its records."""
        if stream not in self._known and not self._rules_out(stream):
            self._owners.setdefault(stream, process)
        if self.is_anothers(process, stream):
            self._refuse(f"the tap sends records of {excerpt(stream)} in a process that did not select them")

    def merge(self, process: int, state: Any) -> dict[str, Any]:
        """The whole state, with that process's part replaced by what it has sent."""
        if (sent := bookmarks_of(state)) is None:
            self._refuse("the tap's state is not kept by stream (under `bookmarks`)")
        for key, value in (state or {}).items():
            if key not in _NOT_A_POSITION and value != self._start.get(key):
                self._refuse(f"the tap keeps {excerpt(key)} in its state outside `bookmarks`")
        owners = {name: self._bookmark_owner(name) for name in (*self._merged, *sent)}
        for name, mark in sent.items():
            is_nobodys = owners[name] is None and name not in self._known and not self._rules_out(name)
            if is_nobodys and mark != self._first.get(name) and mark not in (None, {}):
                self._refuse(f"the tap's bookmark {excerpt(name)} names no stream")
        self._merged = {name: mark for name, mark in self._merged.items() if owners[name] != process}
        self._merged |= {name: mark for name, mark in sent.items() if owners[name] == process}
        rest = {key: value for key, value in self._start.items() if key not in _NOT_A_POSITION}
        return {**rest, "bookmarks": self._merged}

    def _bookmark_owner(self, name: str) -> int | None:
        if name in self._owners or name in self._known:
            return self._owners.get(name)
        # Taps bookmark `shop-public-orders` for a stream that they call `public-orders`.
        endings = (name[place + 1 :] for place, character in enumerate(name) if character in "-.")
        return next((self._owners.get(ending) for ending in endings if ending in self._known), None)

    def _refuse(self, cause: str) -> NoReturn:
        raise ConfigError(f"{self._where}: {cause}, so its streams cannot be read apart. Remove `processes`.")
