"""The check before each commit: could a value of a masked or excluded field be stored under another name?"""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from typing import Any

from tapgate.contracts.shape import StreamPlan
from tapgate.loading.plan import RunPlan
from tapgate.loading.stored_values import all_tables_of
from tapgate.loading.stream import StreamLoader
from tapgate.model.routed import is_routed_id, streams_of
from tapgate.model.settings import StreamSettings
from tapgate.model.stored import HiddenFields, StoredSource
from tapgate.model.typed_in import did_you_mean
from tapgate.schema.field_names import FieldSet, normalised
from tapgate.schema.union import walk
from tapgate.schema.values import dump_json
from tapgate.singer.selection_fields import find_field
from tapgate.singer.state import bookmarks_of
from tapgate.transforms.lineage import hidden_on_arrival, names_to_meet
from tapgate.transforms.records import Transformer
from tapgate.transforms.routes import Route
from tapgate.transforms.watch import FieldWatch

Loaders = Mapping[str, StreamLoader]


class HiddenFieldCheck:
    def __init__(self, plan: RunPlan, stored: StoredSource) -> None:
        self._plan = plan
        self._settings = plan.settings
        self._stored = stored
        self._selection = plan.lineup.selection
        self._watches: dict[str, FieldWatch] = {}

    def transformer(self, plan: StreamPlan) -> Transformer | None:
        """Where anything is hidden, every stream is watched, as any may be another under a new name."""
        own = plan.settings
        if not (own.transforms or self._settings.hides_values):
            return None
        watch = self.watch(plan.id) if self._settings.hides_values else None
        return Transformer(own.transforms, own.exclude, watch, Route(plan.id, own.route).paths)

    def watch(self, stream: str) -> FieldWatch:
        if stream not in self._watches:
            own, selection = self._settings.of(stream), self._selection
            watch = self._watches[stream] = FieldWatch(
                hidden_on_arrival(own),
                FieldSet(own.not_hidden),
                self._stored.facts.hidden.get(stream, HiddenFields()),
                (path for table in all_tables_of(self._stored, stream) for path, _, _ in walk(table.row)),
                schemas_are_inferred=bool(selection and selection.is_inferred),
            )
            if selection and stream in selection.streams:
                watch.see_schema(selection.streams[stream].schema)
        return self._watches[stream]

    def objection(self, loaders: Loaders, skipped: Collection[str], state: Any) -> str | None:
        """Say why nothing may be stored yet. Messages that are still to come may lift it."""
        found: Iterator[str] = self._lost_aliases(loaders, skipped)
        if self._settings.hides_values:
            found = chain(
                self._renamed_streams(loaders),
                self._renamed_fields(loaders),
                self._unmet_fields(loaders),
                self._hidden_bookmarks(loaders, state),
                found,
            )
        return next(found, None)

    def _renamed_fields(self, loaders: Loaders) -> Iterator[str]:
        for stream, loader in loaders.items():
            vanished, new = self.watch(stream).doubts()
            if not new:
                continue
            message = (
                f"Stream {stream!r}: the hidden {_listed(vanished)} is missing where the new {_listed(new)} appears, "
                "which may hold its values. If it is the same field, add the new name to `exclude` or `transforms`. "
                f"If not, set `not_hidden: {dump_json(new)}` on the stream."
            )
            is_deselected = any(".".join(path) in vanished for path in loader.plan.deselected)
            if is_deselected and self._selection and not self._selection.is_inferred:
                message += " If the source has both, `tapgate discover` shows that."
            yield message

    def _unmet_fields(self, loaders: Loaders) -> Iterator[str]:
        """A misspelt name would let its field in clear."""
        shared = names_to_meet(self._settings.defaults)
        read = [stream for stream, loader in loaders.items() if loader.seen]
        for stream in read:
            for field in names_to_meet(self._settings.of(stream)).keys() - shared.keys():
                if not self._has_met(stream, field):
                    yield self._unmet(f"Stream {stream!r} has had no", field, [stream])
        streams = dict.fromkeys([*loaders, *streams_of(self._stored)])
        for field, names in shared.items() if read else ():
            is_left_out = any(self._allows(stream, name) for stream in self._plan.lineup.left_out for name in names)
            if not (is_left_out or any(self._has_met(stream, field) for stream in streams)):
                yield self._unmet("No stream has had the", field, read)

    def _has_met(self, stream: str, field: str) -> bool:
        own = self._settings.of(stream)
        names = names_to_meet(own).get(field, {field})
        is_declared = normalised(field) in map(normalised, own.columns)
        watch = self.watch(stream)
        found = (watch.has_met(name) or watch.is_only_absent(name, self._allows(stream, name)) for name in names)
        return is_declared or any(found)

    def _allows(self, stream: str, field: str) -> bool:
        """Tell whether the catalog lets the stream have the field."""
        entry = self._selection.catalog.streams.get(stream) if self._selection else None
        return entry is not None and find_field(entry.schema, field, exact=False).possible

    def _unmet(self, subject: str, field: str, streams: Collection[str]) -> str:
        met = (".".join(path) for stream in streams for path in self.watch(stream).met.values())
        return (
            f"{subject} field `{field}` to hide. {did_you_mean(field, met, 0.5)}Correct `transforms` or `exclude`. "
            "If the field is yet to come, give it a type under `columns`."
        )

    def _renamed_streams(self, loaders: Loaders) -> Iterator[str]:
        """A stream's own masks do not follow it to another name."""
        settings, stored = self._settings, streams_of(self._stored)
        known = self._selection.catalog.streams if self._selection else {*stored, *settings.streams}
        read = [stream for stream, loader in loaders.items() if loader.seen]
        unknown = [stream for stream in read if stream not in known]
        for stream, own in settings.streams.items():
            if is_routed_id(stream) or not _hides_more(own, settings.defaults):
                continue
            is_expected = stream in loaders or not self._selection
            is_silent = is_expected and not (stream in loaders and loaders[stream].spoke)
            for other in unknown:
                if is_silent or (self._selection and self._shows_fields_of(other, own)):
                    yield self._alias(stream, other)
            if is_silent and read and not self._selection and stream not in stored:
                yield (
                    f"No message named the stream {stream!r}, which has masks or exclusions. "
                    f"{did_you_mean(stream, read, 0.5)}Correct its name under `streams`, or remove it."
                )

    def _shows_fields_of(self, stream: str, other: StreamSettings) -> bool:
        own = self._settings.of(stream)
        theirs, allowed = hidden_on_arrival(other), (hidden_on_arrival(own), FieldSet(own.not_hidden))
        paths = (path for path in self.watch(stream).met.values() if path in theirs)
        return any(not any(fields.covers(path) for fields in allowed) for path in paths)

    def _alias(self, stream: str, other: str) -> str:
        if self._selection:
            step = f'run `tapgate discover`, or add "!{other}" to `select`'
        else:
            step = f"give {other!r} an entry under `streams`, even an empty one"
        return (
            f"The unknown stream {other!r} may be {stream!r} under another name, and would escape its masks and "
            f"exclusions. If it is, set those on the source, or on the name that the messages use. If not, {step}."
        )

    def _lost_aliases(self, loaders: Loaders, skipped: Collection[str]) -> Iterator[str]:
        """Were a selected stream skipped under another name, its bookmark would move past rows that are not stored."""
        silent = [stream for stream in self._plan.lineup.plans if not loaders[stream].spoke] if skipped else []
        for name in skipped if silent else ():
            yield (
                f"The tap sends the stream {name!r}, which its catalog lacks and `select` does not match, and nothing "
                f'of {silent[0]!r}. If that is its other name, have a glob of `select` match both, as "*" does. '
                f'If not, add "!{name}" to `select`.'
            )

    def _hidden_bookmarks(self, loaders: Loaders, state: Any) -> Iterator[str]:
        for stream, bookmark in (bookmarks_of(state) or {}).items():
            if stream not in loaders or not isinstance(bookmark, dict):
                continue
            # Without a catalog, nothing else tells that a tap keeps a field's value under that field's name.
            names = [] if self._selection else [name for name in bookmark if name != "version"]
            hidden = hidden_on_arrival(self._settings.of(stream))
            for name in (bookmark.get("replication_key"), *names):
                if isinstance(name, str) and (name,) in hidden and self.watch(stream).has_met(name):
                    yield (
                        f"Stream {stream!r}: its bookmark holds a value of the hidden `{name}`, which would be stored "
                        "with the state. Have the tap use another replication key, or leave that field clear."
                    )


def _hides_more(own: StreamSettings, shared: StreamSettings) -> bool:
    masks = (transform for transform in own.transforms if transform.hides and not transform.is_alias)
    return own.exclude != shared.exclude or any(mask not in shared.transforms for mask in masks)


def _listed(names: Collection[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
