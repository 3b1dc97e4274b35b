"""Which name each table of a run gets, and whether it is free."""

from collections.abc import Collection

from tapgate.core.errors import ConfigError
from tapgate.core.settings import LoadSettings
from tapgate.core.stored import BY_RECORD, StoredSource, is_routed_id, routed_id, tables_of
from tapgate.destinations.base import Destination
from tapgate.schema.names import Naming
from tapgate.transforms.routes import Route


def chosen_table(settings: LoadSettings, stream: str, naming: Naming) -> str | None:
    table = settings.of(stream).table
    return None if table is None else naming.distinct(table, ())


def routed_home(settings: LoadSettings, stream: str, naming: Naming) -> str | None:
    """As in `SourceFacts.routed_to`; None for a stream that no rule matches."""
    route = Route(stream, settings.of(stream).route)
    if route.is_by_record:
        return BY_RECORD
    return None if route.fixed is None else naming.distinct(route.fixed, ())


def starts_anew(stored: StoredSource, settings: LoadSettings, stream: str, naming: Naming) -> bool:
    """Whether the table that holds the stream's earlier rows is gone, or is no longer its table."""
    was, home = stored.facts.routed_to.get(stream), routed_home(settings, stream, naming)
    table = stored.tables.get(stream)
    if home != was:
        return was is not None or table is not None or stream in stored.dropped
    if home is not None:
        return home != BY_RECORD and not tables_of(stored, stream)
    return stream in stored.dropped or bool(table and chosen_table(settings, stream, naming) not in (None, table.name))


class TableNames:
    def __init__(
        self,
        source: str,
        destination: Destination,
        settings: LoadSettings,
        stored: StoredSource,
        selected: Collection[str],
    ) -> None:
        self._source = source
        self._dataset = destination.dataset
        self._naming = naming = destination.naming
        self._settings = settings
        self._owners = stored.owners
        self._streams = {table.name: stream for stream, table in stored.tables.items()}  # by table
        for stream, table in stored.tables.items():
            if table.unnesting:
                self._streams |= dict.fromkeys(table.unnesting.tables.values(), f"{stream} ")
        homes = {stream: routed_home(settings, stream, naming) for stream in selected}
        chosen = {chosen_table(settings, stream, naming) for stream in settings.streams if not is_routed_id(stream)}
        self._reserved = {name for name in chosen if name}
        new = [stream for stream in selected if homes[stream] is None and stream not in stored.tables]
        taken = {*self._reserved, *self._streams, *filter(None, homes.values())}
        self._planned = naming.assign((stream for stream in new if not settings.of(stream).table), taken)
        self._reserved.update(self._planned.values())

    def child(self, stream: str, wanted: str) -> str:
        name = self._naming.distinct(wanted, {*self._reserved, *self._streams, *self._owners})
        self._streams[name] = f"{stream} "  # so that not even its own stream takes it
        return name

    def own(self, stream: str) -> str:
        name = chosen_table(self._settings, stream, self._naming) or self._planned.get(stream)
        name = name or self._naming.distinct(stream, self._reserved | self._streams.keys())
        place = f"Stream {stream!r}: the table {self._dataset}.{name}"
        if (other := self._streams.setdefault(name, stream)) != stream:
            raise ConfigError(
                f"{place} is also that of {_described(other)}. Give one of them another `table`, or `route` both there."
            )
        if cause := self._foreign(name):
            raise ConfigError(f"{place} {cause}. Give {self._source} another dataset, or the stream another `table`.")
        return name

    def claim_routed(self, name: str) -> str | None:
        """Else why no stream can be routed there."""
        other = self._streams.get(name)
        if other == routed_id(name):
            return None
        if other is not None or name in self._reserved:
            owner = _described(other) if other else "another stream"
            return f"the table {self._dataset}.{name} is that of {owner}, and a route cannot take over a plain table"
        if cause := self._foreign(name):
            return f"the table {self._dataset}.{name} {cause}"
        self._streams[name] = routed_id(name)
        return None

    def _foreign(self, name: str) -> str | None:
        if name not in self._owners:
            return None
        owner = self._owners[name]
        return f"belongs to the source {owner!r}" if owner else "exists and is not one that Tapgate loads"


def _described(stream: str) -> str:
    return "a route" if is_routed_id(stream) else f"the stream {stream.rstrip()!r}"
