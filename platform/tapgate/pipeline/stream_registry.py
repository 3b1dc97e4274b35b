"""The streams of a run: what messages and bookmarks call them, and which table each one gets."""

from dataclasses import replace
from functools import partial

from tapgate.contracts.shape import Ground, StreamPlan
from tapgate.contracts.validators import import_validators
from tapgate.core.bad_records import Violation
from tapgate.core.errors import ConfigError
from tapgate.core.routed import BY_RECORD, as_seen_by, routed_id, routed_tables_of, streams_of, tables_of
from tapgate.core.settings import Mode
from tapgate.core.stored import StoredSource, Table
from tapgate.pipeline.hidden_fields import HiddenFieldCheck
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.routed_table import RoutedTable
from tapgate.pipeline.staging import Staging
from tapgate.pipeline.stream import StreamLoader
from tapgate.pipeline.table_names import TableNames, chosen_table, routed_home, starts_anew
from tapgate.schema.evolve import walk
from tapgate.schema.field_names import FieldSet
from tapgate.singer.messages import Record, Schema
from tapgate.transforms.checks import check_hiding, check_route_is_loaded
from tapgate.transforms.lineage import names_to_meet
from tapgate.transforms.records import Transformer
from tapgate.transforms.routes import Route, import_router

_MOST_REMEMBERED = 10_000


class StreamRegistry:
    def __init__(self, run: RunPlan, stored: StoredSource, staging: Staging) -> None:
        selected_streams, settings, destination = run.selected_streams, run.settings, run.destination
        check_hiding(settings)
        self.selected_streams = selected_streams
        self.has_transforms = bool(settings.transforms) or settings.hides_values
        self.hides_values = settings.hides_values
        self.capabilities = destination.capabilities
        self.loaders: dict[str, StreamLoader] = {}
        self.skipped: dict[str, None] = {}  # streams that the catalog lacks and no glob of `select` matches
        self.hidden = HiddenFieldCheck(run, stored)
        self.rules = settings.rules_of_routes
        self._routers = {rule.python: import_router(rule.python, run.folder) for rule in self.rules if rule.python}
        self._normal: dict[str, str] = {}  # table names, by what a route gave
        self._redact = run.redact
        self._settings = settings
        self._stored = stored
        self._naming = destination.naming
        self._staging = staging
        self._warn = run.warn
        self._limits = run.limits
        wanted = (name for each in (settings.defaults, *settings.streams.values()) for name in each.contract.validators)
        self._validators = import_validators(dict.fromkeys(wanted), run.folder, run.redact)
        self._by_name: dict[str, StreamLoader | None] = {}
        self._names = TableNames(run.source, destination, settings, stored, selected_streams.selected)
        self._routed: dict[str, RoutedTable] = {}
        for plan in selected_streams.plans.values():
            self._open(plan)

    def loader(self, name: str) -> StreamLoader | None:
        """The loader for the `stream` of a message; None for a stream that is not part of the run."""
        if name not in self._by_name:
            ids = self.selected_streams.ids_named(name)
            if len(ids) > 1 and ids[0] in self.loaders:
                raise ConfigError(
                    f"The tap calls each of the streams {', '.join(ids)} {name!r} in its messages, so their records "
                    "cannot be told apart. If the tap obeys selection, select each in a source of its own."
                )
            selection = self.selected_streams.selection
            if ids:
                self._by_name[name] = self.loaders.get(ids[0])
            elif selection and selection.rules_out(name):
                self._by_name[name] = self.skipped[name] = None
            else:
                self._by_name[name] = self._open(StreamPlan(name, self._settings.of(name)))
                if self.selected_streams.plans:
                    self.loaders[name].warn("the catalog has no such stream, but the tap sends it, so it is loaded")
        return self._by_name[name]

    def every_loader(self) -> list[StreamLoader]:
        return [each for loader in self.loaders.values() for each in loader.family]

    def transformer(self, name: str) -> Transformer | None:
        loader = self._by_name.get(name) or (self.loader(name) if name else None)
        return loader.transformer if loader else None

    def known_loader(self, name: str | None) -> StreamLoader | None:
        """As `loader`, but a name out of an unreadable line starts no new stream."""
        if name is None:
            return None
        if ids := self.selected_streams.ids_named(name):
            return self.loaders.get(ids[0]) if len(ids) == 1 else None
        return self.loader(name) if name in self.loaders or name in streams_of(self._stored) else None

    def warn_of_unused_columns(self) -> None:
        """Such a setting is not refused, since records may bring fields that no schema declares."""
        shared = self._settings.defaults.columns.keys()
        seen: set[str] = set()
        for loader in self.loaders.values():
            paths = {".".join(path) for each in loader.family for path, _, _ in walk(each.shape.table.row)}
            seen |= paths
            own = loader.plan.settings
            for path in sorted(own.columns.keys() - shared - paths - names_to_meet(own).keys()) if paths else ():
                loader.warn(f"`columns` names {path}, which the stream has not had so far")
        seen |= names_to_meet(self._settings.defaults).keys() if seen else set()
        for path in sorted(shared - seen) if seen and not self.selected_streams.is_partial else ():
            self._warn(f"`columns` names {path}, which no stream has had so far")

    def destination_of(self, head: StreamLoader, message: Record, schema: Schema | None) -> StreamLoader | Violation:
        """For a stream that is routed by record: the loader of this one's table, or why it has none."""
        wanted = head.route.table_of(message, schema, self._routers)
        if not isinstance(wanted, str):
            return wanted._replace(message=self._redact(wanted.message))
        if (name := self._normal.get(wanted)) is None:
            name = self._naming.distinct(wanted, ())
            self._normal |= {wanted: name} if len(self._normal) < _MOST_REMEMBERED else {}
        return self.branch(head, name)

    def branch(self, head: StreamLoader, name: str) -> StreamLoader | Violation:
        if name not in head.branches:
            if len(head.branches) >= self._limits.tables:
                return Violation("limit", (), f"{name} would pass the {self._limits.tables:,} of `limits.tables`")
            if cause := self._names.claim_routed(name):
                return Violation("tables", (), cause)
            self._open_branch(head, name)
        return head.branches[name]

    def _open(self, plan: StreamPlan) -> StreamLoader:
        stream, stored = plan.id, self._stored
        excluded = FieldSet(plan.settings.exclude, paths=plan.deselected)
        check_route_is_loaded(stream, Route(stream, plan.settings.route), excluded)
        anew = starts_anew(stored, self._settings, stream, self._naming)
        home = routed_home(self._settings, stream, self._naming)
        if home is None:
            before = stored.tables.get(stream)
            if before and chosen_table(self._settings, stream, self._naming) not in (None, before.name):
                before = None
            loader = self._loader(plan, before or Table(self._names.own(stream), stream), before, anew)
        elif home == BY_RECORD:
            loader = self._loader(plan, Table(stream, stream), None, anew, refusal="its records pick their own tables")
        elif cause := self._names.claim_routed(home):
            raise ConfigError(f"Stream {stream!r} cannot be routed: {cause}. Give its `route` another `table`.")
        else:
            loader = self._member(plan, home, anew)
        self.loaders[stream], loader.home = loader, home
        for table in routed_tables_of(stored, stream) if home == BY_RECORD else ():
            if not table.fixed:
                self._open_branch(loader, table.name)
        self._check_key_hash(loader)
        if anew:
            left = ", ".join(each.name for each in tables_of(stored, stream))
            was = f"{left} is left as it is" if left else "was dropped"
            loader.warn(
                f"its table {was}; {'its route' if home == BY_RECORD else loader.shape.table.name} starts empty"
            )
            if loader.branches and loader.shape.ground.is_read_again:
                loader.warn(f"its rows from an earlier route in {', '.join(loader.branches)} are replaced")
        return loader

    def _check_key_hash(self, loader: StreamLoader) -> None:
        stream = loader.plan.id
        table = next((each for each in tables_of(self._stored, stream) if each.loaded and each.keys), None)
        if not table or loader.restarts or loader.shape.ground.starts_anew:
            return
        if self._stored.facts.key_hashes.get(stream, "") != loader.key_hash:
            raise ConfigError(
                f"Stream {stream!r}: the keys of {table.name} were stored with another HASH or `key`, or with none, so "
                "new rows would not meet them. Put that back, or sync with --full-refresh."
            )

    def _open_branch(self, head: StreamLoader, name: str) -> None:
        head.add_branch(self._member(head.given_plan, name, head.shape.ground.starts_anew, head))
        if (branch := head.branches[name]).stored and branch.stored.fixed:
            fate = "are replaced" if branch.shape.ground.is_read_again or branch.restarts else "stay"
            head.warn(f"its route leads to {name} again, where the rows from its earlier route {fate}")
        if routed_id(name) in self._stored.dropped:
            head.warn(f"its table {name} was dropped, and starts empty; --full-refresh would fill it")

    def _member(self, plan: StreamPlan, name: str, anew: bool, head: StreamLoader | None = None) -> StreamLoader:
        if name not in self._routed:
            stored = self._stored.tables.get(routed_id(name))
            is_whole = not stored or all(self._may_come(stream, name) for stream in stored.members)
            self._routed[name] = RoutedTable(name, stored, self.selected_streams.full_refresh and is_whole)
        routed = self._routed[name]
        if agreed := self._settings.streams.get(routed_id(name)):  # by a contract file
            contract = (
                plan.settings.contract if agreed.contract == self._settings.defaults.contract else agreed.contract
            )
            keys = plan.settings.keys if agreed.keys is None else agreed.keys
            plan = replace(plan, settings=replace(plan.settings, contract=contract, keys=keys))
        routed.admit(plan)
        before = routed.stored and as_seen_by(plan.id, routed.stored)
        loader = self._loader(plan, before or Table(name, plan.id), before, anew, routed=routed, head=head)
        if self.selected_streams.full_refresh and not routed.rebuild:
            loader.warn(f"{name} keeps its column types, as it holds other streams' rows too")
        return loader

    def _may_come(self, stream: str, name: str) -> bool:
        """Whether this run is sure to refresh the rows that the stream has in that table."""
        if stream not in self.selected_streams.plans:
            return False
        home = routed_home(self._settings, stream, self._naming)
        return home == name or (home == BY_RECORD and not self._stored.tables[routed_id(name)].members[stream].fixed)

    def _loader(
        self,
        plan: StreamPlan,
        table: Table,
        before: Table | None,
        anew: bool,
        refusal: str | None = None,
        routed: RoutedTable | None = None,
        head: StreamLoader | None = None,
    ) -> StreamLoader:
        stream, facts, agreed = plan.id, self._stored.facts, self._settings.agreed
        listed_as = routed_id(table.name) if routed else stream
        if agreed is None:
            was_made = bool(before) or listed_as in self._stored.dropped or (anew and not head)
            tables_settled, is_expected = table.settled, was_made or not facts.settled or stream in facts.expected
            cause = f"the table {table.name} is new"
        else:
            tables_settled = is_expected = listed_as in agreed
            cause = f"the contract file has no table {table.name if routed else 'for this stream'}"
        is_frozen = plan.settings.contract.tables is not Mode.EVOLVE
        refusal = refusal or (cause if is_frozen and not is_expected else None)
        ground = Ground(
            self._naming,
            self.capabilities,
            self._limits,
            partial(self._names.child, listed_as),
            agreed.get(listed_as) if agreed else None,
            refusal,
            tables_frozen=is_frozen and tables_settled,
            rebuild=routed.rebuild if routed else self.selected_streams.full_refresh,
            starts_anew=anew,
            is_read_again=anew and stream in self.selected_streams.plans,
            restarts=self.selected_streams.full_refresh,
            peers=routed.shapes if routed and not refusal else None,
        )
        loader = StreamLoader(
            plan,
            table,
            before,
            ground=ground,
            validators=[self._validators[name] for name in plan.settings.contract.validators],
            first_sequence=self._stored.next_sequence,
            staging=self._staging,
            warn=self._warn,
            transformer=None if head else self.hidden.transformer(plan),
            routed=routed,
            head=head,
        )
        if before and before.loaded and ground.restarts and refusal and not plan.settings.replaces:
            if not before.keys or plan.settings.write == "append":
                raise ConfigError(
                    f"Stream {stream!r} cannot be refreshed: {refusal}, so every record would be kept aside, "
                    f"and a replay would double the rows of {before.name}. Add the table to the file, or leave the "
                    "stream out."
                )
            loader.warn(f"{before.name} is not rebuilt, as {refusal}")
        return loader
