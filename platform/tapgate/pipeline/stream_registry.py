"""The streams of a run: what messages and bookmarks call them, and which table each one gets."""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache, partial

from tapgate.contracts.context import StreamPlan, TableContext, TableOwner
from tapgate.contracts.validators import import_validators
from tapgate.core.bad_records import Violation
from tapgate.core.errors import ConfigError
from tapgate.core.events import Record, StreamSchema
from tapgate.core.settings import LoadSettings, Mode
from tapgate.core.stored import (
    BY_RECORD,
    StoredSource,
    Table,
    as_seen_by,
    is_routed_id,
    routed_id,
    routed_tables_of,
    streams_of,
    tables_of,
)
from tapgate.destinations.base import Destination
from tapgate.pipeline.earlier_rows import refusal_to_drop
from tapgate.pipeline.hidden_fields import HiddenFieldCheck
from tapgate.pipeline.history import refusal_of_history
from tapgate.pipeline.moves import RowMover
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.staging import Staging
from tapgate.pipeline.stream import StreamLoader
from tapgate.pipeline.table import RoutedTable, TableLoader
from tapgate.schema.evolve import walk
from tapgate.schema.field_names import FieldSet
from tapgate.schema.names import Naming
from tapgate.transforms.lineage import names_to_meet
from tapgate.transforms.routes import Route, import_router
from tapgate.transforms.schemas import check_hiding, check_route_is_loaded, transformed_keys

_MOST_REMEMBERED = 10_000


class StreamRegistry:
    def __init__(self, run: RunPlan, stored: StoredSource, staging: Staging) -> None:
        selected_streams, settings, destination = run.selected_streams, run.settings, run.destination
        check_hiding(settings.every)
        self.selected_streams = selected_streams
        self.streams: dict[str, StreamLoader] = {}
        self._capabilities = destination.capabilities
        self.skipped: dict[str, None] = {}  # streams that the catalog lacks and no glob of `select` matches
        self.hidden = HiddenFieldCheck(run, stored)
        routers = (rule.python for rule in settings.rules_of_routes if rule.python)
        self._routers = {name: import_router(name, run.folder) for name in routers}
        self._table_name = lru_cache(_MOST_REMEMBERED)(lambda wanted: destination.naming.distinct(wanted, ()))
        self._run = run
        self._redact = run.redact
        self._settings = settings
        self._stored = stored
        self._naming = destination.naming
        self._staging = staging
        self._warn = run.warn
        self._limits = run.limits
        wanted = (name for own in settings.every for name in own.contract.validators)
        self._validators = import_validators(dict.fromkeys(wanted), run.folder, run.redact)
        self._by_name: dict[str, StreamLoader | None] = {}
        self._names = TableNames(run.source, destination, settings, stored, selected_streams.selected)
        self._destination = destination
        self._routed: dict[str, RoutedTable] = {}
        for plan in selected_streams.plans.values():
            self._open(plan)

    def stream_named(self, name: str) -> StreamLoader | None:
        """Give the stream that an event names, or None where that is not part of the run."""
        if name not in self._by_name:
            ids = self.selected_streams.ids_named(name)
            if len(ids) > 1 and ids[0] in self.streams:
                raise ConfigError(
                    f"The tap calls each of the streams {', '.join(ids)} {name!r} in its messages, so their records "
                    "cannot be told apart. If the tap obeys selection, select each in a source of its own."
                )
            if ids:
                self._by_name[name] = self.streams.get(ids[0])
            elif not self.selected_streams.wants(name):
                self._by_name[name] = self.skipped[name] = None
            else:
                self._by_name[name] = self._open(StreamPlan(name, self._settings.of(name)))
                if self.selected_streams.plans:
                    self.streams[name].warn("the catalog has no such stream, but the tap sends it, so it is loaded")
        return self._by_name[name]

    def known_stream(self, name: str | None) -> StreamLoader | None:
        """As `stream_named`, but a name out of an unreadable line starts no new stream."""
        if name is None:
            return None
        if ids := self.selected_streams.ids_named(name):
            return self.streams.get(ids[0]) if len(ids) == 1 else None
        return self.stream_named(name) if name in self.streams or name in streams_of(self._stored) else None

    def every_loader(self) -> list[TableLoader]:
        return [loader for stream in self.streams.values() for loader in stream.loaders]

    def warn_of_unused_columns(self) -> None:
        """Such a setting is not refused, since records may bring fields that no schema declares."""
        levels = [self._settings.defaults, *self._settings.globs.values()]
        shared = {path for level in levels for path in level.columns}
        seen: set[str] = set()
        for stream in self.streams.values():
            paths = {".".join(path) for loader in stream.loaders for path, _, _ in walk(loader.shape.table.row)}
            seen |= paths
            own = stream.plan.settings
            if paths:
                for path in sorted(own.columns.keys() - shared - paths - names_to_meet(own).keys()):
                    stream.warn(f"`columns` names {path}, which the stream has not had so far")
        if seen and not self.selected_streams.is_partial:
            for path in sorted(shared - seen - {path for level in levels for path in names_to_meet(level)}):
                self._warn(f"`columns` names {path}, which no stream has had so far")

    def table_for(self, stream: StreamLoader, record: Record, schema: StreamSchema | None) -> TableLoader | Violation:
        """For a stream that is routed by record, give the loader of this one's table, or say why it has none."""
        wanted = stream.route.table_of(record, schema, self._routers)
        if not isinstance(wanted, str):
            return wanted._replace(message=self._redact(wanted.message))
        return self.branch(stream, self._table_name(wanted))

    def branch(self, stream: StreamLoader, name: str) -> TableLoader | Violation:
        if name not in stream.branches:
            if len(stream.branches) >= self._limits.tables:
                return Violation("limit", (), f"{name} would pass the {self._limits.tables:,} of `limits.tables`")
            if cause := self._names.claim_routed(name):
                return Violation("tables", (), cause)
            self._open_branch(stream, name)
            if stream.refusal:
                raise stream.refusal
        return stream.branches[name]

    def _open(self, plan: StreamPlan) -> StreamLoader:
        check_hiding([plan.settings])  # as two globs may clash only where they meet
        stored, home = self._stored, routed_home(self._settings, plan.id, self._naming)
        excluded = FieldSet(plan.settings.exclude, paths=plan.deselected)
        check_route_is_loaded(plan.id, Route(plan.id, plan.settings.route), excluded)
        anew = starts_anew(stored, self._settings, plan.id, self._naming)
        stream = StreamLoader(
            plan,
            home=home,
            full_refresh=self.selected_streams.refreshes(plan.id),
            first_sequence=stored.next_sequence,
            transformer=self.hidden.transformer(plan),
            table_for=self.table_for,
            warn=self._warn,
        )
        stream.main = self._main_loader(stream, anew)
        stream.mover = RowMover(stream, self._run, self._staging)
        self.streams[plan.id] = stream
        if home == BY_RECORD:
            for table in routed_tables_of(stored, plan.id):
                if not table.fixed:
                    self._open_branch(stream, table.name)
        self._check_key_hash(stream)
        if not (stream.restarts or anew or stream.refusal):
            stream.refusal = refusal_to_drop(plan.id, plan.settings, stored, self._run.destination)
        stream.refusal = stream.refusal or self.hidden.refusal_of_copy(plan.id)
        if not self._capabilities.holds_rows:
            self._check_for_target(stream)
        if anew:
            left = ", ".join(table.name for table in tables_of(stored, plan.id))
            was = f"{left} is left as it is" if left else "was dropped"
            stream.warn(f"its table {was}; {stream.main.table_name or 'its route'} starts empty")
            if stream.branches and stream.main.context.is_read_again:
                stream.warn(f"its rows from an earlier route in {', '.join(stream.branches)} are replaced")
        return stream

    def _main_loader(self, stream: StreamLoader, anew: bool) -> TableLoader:
        if stream.home == BY_RECORD:
            no_table = Table(stream.id, stream.id)
            return self._loader(stream, stream.plan, no_table, None, anew, refusal="its records pick their own tables")
        if stream.home is not None:
            if cause := self._names.claim_routed(stream.home):
                raise ConfigError(f"Stream {stream.id!r} cannot be routed: {cause}. Give its `route` another `table`.")
            return self._routed_loader(stream, stream.home, anew)
        before = self._stored.tables.get(stream.id)
        if before and chosen_table(self._settings, stream.id, self._naming) not in (None, before.name):
            before = None
        return self._loader(stream, stream.plan, before or Table(self._names.own(stream.id), stream.id), before, anew)

    def _check_key_hash(self, stream: StreamLoader) -> None:
        table = next((table for table in tables_of(self._stored, stream.id) if table.loaded and table.keys), None)
        if not table or stream.restarts or stream.main.context.starts_anew:
            return
        if self._stored.facts.key_hashes.get(stream.id, "") != stream.key_hash:
            raise ConfigError(
                f"Stream {stream.id!r}: the keys of {table.name} were stored with another HASH or `key`, or with none, "
                "so new rows would not meet them. Put that back, or sync with --full-refresh."
            )

    def _check_for_target(self, stream: StreamLoader) -> None:
        """Refuse what takes a look at the stored rows."""
        plan = stream.plan
        keys = plan.catalog_keys if plan.settings.keys is None else plan.settings.keys
        if plan.replication == "log_based" and not set(stream.route.fields) <= set(keys):
            raise ConfigError(
                f"Stream {stream.id!r} is log-based, and a Singer target cannot be asked which table a deleted row is "
                f"in. Route it by its name or by its keys ({', '.join(keys)})."
            )
        appended = [loader.stored.name for loader in stream.loaders if loader.stored and loader.stored.appended]
        if appended and plan.settings.write != "append" and not (stream.restarts or stream.main.context.starts_anew):
            raise ConfigError(
                f"Stream {stream.id!r} was appended to {appended[0]}, and a Singer target cannot be told to merge the "
                "rows that it has. Sync with --full-refresh, or set `write: append` again."
            )

    def _open_branch(self, stream: StreamLoader, name: str) -> None:
        branch = self._routed_loader(stream, name, stream.main.context.starts_anew)
        stream.add_branch(branch)
        if branch.stored and branch.stored.fixed:
            fate = "are replaced" if branch.context.is_read_again or stream.restarts else "stay"
            stream.warn(f"its route leads to {name} again, where the rows from its earlier route {fate}")
        if routed_id(name) in self._stored.dropped:
            stream.warn(f"its table {name} was dropped, and starts empty; --full-refresh would fill it")

    def _routed_loader(self, stream: StreamLoader, name: str, anew: bool) -> TableLoader:
        if name not in self._routed:
            stored = self._stored.tables.get(routed_id(name))
            is_whole = not stored or all(self._may_come(member, name) for member in stored.members)
            self._routed[name] = RoutedTable(name, stored, self._rebuilds(stream.plan) and is_whole)
        routed, plan = self._routed[name], stream.plan
        if agreed := self._settings.streams.get(routed_id(name)):  # by a contract file
            own = plan.settings
            contract = own.contract if agreed.contract == self._settings.defaults.contract else agreed.contract
            keys = own.keys if agreed.keys is None else transformed_keys(agreed.keys, own.transforms, plan.id)
            plan = replace(plan, settings=replace(own, contract=contract, keys=keys))
        routed.admit(plan)
        before = routed.stored and as_seen_by(plan.id, routed.stored)
        loader = self._loader(stream, plan, before or Table(name, plan.id), before, anew, routed=routed)
        if self._rebuilds(plan) and not routed.rebuild:
            stream.warn(f"{name} keeps its column types, as it holds other streams' rows too")
        return loader

    def _rebuilds(self, plan: StreamPlan) -> bool:
        """Tell whether the run gives the stream's tables their columns anew. Earlier versions need theirs."""
        return self.selected_streams.refreshes(plan.id) and plan.settings.write != "history"

    def _may_come(self, stream: str, name: str) -> bool:
        """Tell whether this run is sure to refresh the rows that the stream has in that table."""
        if stream not in self.selected_streams.plans or not self.selected_streams.refreshes(stream):
            return False
        home = routed_home(self._settings, stream, self._naming)
        return home == name or (home == BY_RECORD and not self._stored.tables[routed_id(name)].members[stream].fixed)

    def _loader(
        self,
        stream: StreamLoader,
        plan: StreamPlan,
        table: Table,
        before: Table | None,
        anew: bool,
        refusal: str | None = None,
        routed: RoutedTable | None = None,
    ) -> TableLoader:
        facts, agreed, full_refresh = (
            self._stored.facts,
            self._settings.agreed,
            self.selected_streams.refreshes(plan.id),
        )
        listed_as = routed_id(table.name) if routed else plan.id
        if agreed is None:
            is_branch = routed and stream.route.is_by_record
            was_made = bool(before) or listed_as in self._stored.dropped or (anew and not is_branch)
            tables_settled, is_expected = table.settled, was_made or not facts.settled or plan.id in facts.expected
            cause = f"the table {table.name} is new"
        else:
            tables_settled = is_expected = listed_as in agreed
            cause = f"the contract file has no table {table.name if routed else 'for this stream'}"
        is_frozen = plan.settings.contract.tables is not Mode.EVOLVE
        refusal = refusal or (cause if is_frozen and not is_expected else None)
        context = TableContext(
            self._naming,
            self._capabilities,
            self._limits,
            partial(self._names.child, listed_as),
            agreed.get(listed_as) if agreed else None,
            refusal,
            tables_frozen=is_frozen and tables_settled,
            rebuild=routed.rebuild if routed else self._rebuilds(plan),
            refreshes_history=full_refresh and plan.settings.write == "history",
            starts_anew=anew,
            is_read_again=anew and plan.id in self.selected_streams.plans,
            is_routed=bool(routed and not refusal),
            owner=routed.owner if routed and not refusal else TableOwner(),
        )
        validators = [self._validators[name] for name in plan.settings.contract.validators]
        loader = TableLoader(
            stream,
            plan,
            table,
            before,
            context=context,
            validators=validators,
            staging=self._staging,
            destination=self._destination,
            routed=routed,
        )
        if not (self._run.dry_run and self._run.on_load):  # a verification only reads
            stream.refusal = stream.refusal or refusal_of_history(loader)
        if before and before.loaded and full_refresh and refusal and not plan.settings.replaces:
            if not before.keys or plan.settings.write == "append":
                raise ConfigError(
                    f"Stream {plan.id!r} cannot be refreshed: {refusal}, so every record would be kept aside, "
                    f"and a replay would double the rows of {before.name}. Add the table to the file, or leave the "
                    "stream out."
                )
            stream.warn(f"{before.name} is not rebuilt, as {refusal}")
        return loader


# Which name each table of a run gets, and whether it is free.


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
        named = [*settings.streams, *selected]
        chosen = {chosen_table(settings, stream, naming) for stream in named if not is_routed_id(stream)}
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
