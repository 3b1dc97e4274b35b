"""Whether a source's transforms fit its catalog. A mask that misses its field would let the clear values in."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tapgate.core.errors import ConfigError
from tapgate.core.settings import Kind, LoadSettings, Transform
from tapgate.core.user_input import did_you_mean
from tapgate.schema.field_names import FieldSet, normalised
from tapgate.singer.selection import SelectedStream, Selection
from tapgate.singer.selection_fields import FieldSearch, find_field
from tapgate.transforms.routes import Route
from tapgate.transforms.schemas import is_on, transformed_keys, transformed_schema


def check_transforms(selection: Selection, settings: LoadSettings) -> None:
    shared = [transform for transform in settings.defaults.transforms if not transform.is_alias]
    of_shared: list[tuple[Transform, FieldSearch]] = []
    for stream in selection.streams.values():
        own = settings.of(stream.id).transforms
        transformed_keys(stream.keys, own, stream.id)
        _check_replication_key(stream, own)
        for transform, search in _searches(stream.schema, own):
            _check_rename(stream, transform)
            if transform in shared:
                of_shared.append((transform, search))
            elif not search.possible:
                raise _no_such_field(f"Stream `{stream.id}` has no", transform, search.alternatives)
    for transform in shared:
        found = [search for searched, search in of_shared if searched == transform]
        found += [_search(stream.schema, transform) for stream in selection.catalog.streams.values()]
        if transform.kind is not Kind.SET and not any(search.possible for search in found):
            raise _no_such_field(
                "No stream has the", transform, [name for search in found for name in search.alternatives]
            )


def check_hiding(settings: LoadSettings) -> None:
    """Refuse settings that would carry an excluded field past `exclude`, or mask one field in two ways."""
    for own in (settings.defaults, *settings.streams.values()):
        excluded = FieldSet(own.exclude)
        masks: dict[str, Transform] = {}
        for transform in own.transforms:
            path = tuple(transform.field.split("."))
            if transform.kind is Kind.RENAME and (excluded.covers(path) or excluded.names_one_inside(path)):
                raise ConfigError(
                    f"The RENAME of `{transform.field}` clashes with a field which is excluded, as that would be "
                    "loaded under its new name. Use a DROP before the RENAME instead."
                )
            if transform.hides and not transform.is_alias:
                first = masks.setdefault(normalised(transform.field), transform)
                if first.field != transform.field and replace(first, field=transform.field) != transform:
                    raise ConfigError(
                        f"`{first.field}` and `{transform.field}` are one field to a mask, but are masked in two ways. "
                        "Keep one, or RENAME one of the fields first."
                    )


def check_route_is_loaded(stream: str, route: Route, excluded: FieldSet) -> None:
    for name in route.fields:
        if excluded.covers((name,)) or excluded.covers(tuple(name.split("."))):
            raise ConfigError(
                f"Stream `{stream}` is routed by `{name}`, which is excluded or deselected, and its values would "
                "stand in the tables' names. Load that field, or change the `route`."
            )


def _search(schema: dict[str, Any], transform: Transform) -> FieldSearch:
    return find_field(schema, transform.field, exact=not transform.hides)


def _searches(schema: dict[str, Any], transforms: tuple[Transform, ...]) -> Iterator[tuple[Transform, FieldSearch]]:
    """Each one's field, looked for in what those before it leave."""
    for transform in transforms:
        if transform.kind is not Kind.SET and not transform.is_alias:
            yield transform, _search(schema, transform)
        schema = transformed_schema(schema, [transform])


def _check_replication_key(stream: SelectedStream, transforms: tuple[Transform, ...]) -> None:
    names = {stream.replication_key} if stream.replication_key else set()
    for transform in transforms:
        if transform.hides and is_on(transform, names):
            raise ConfigError(
                f"Stream `{stream.id}`: {transform.kind} on `{transform.field}` would leave its clear values in "
                "the state. "
                "Choose another `replication_key`."
            )
        if transform.kind is Kind.RENAME and transform.field in names:
            names.add(transform.to)


def _check_rename(stream: SelectedStream, transform: Transform) -> None:
    place = f"Stream `{stream.id}`: {transform.kind} on `{transform.field}`"
    if transform.kind is Kind.RENAME:
        for path in map(".".join, stream.deselected):
            if path in (transform.field, transform.new_field) or path.startswith(f"{transform.field}."):
                raise ConfigError(f"{place} clashes with `{path}`, which is excluded. Use a DROP before it instead.")


def _no_such_field(subject: str, transform: Transform, names: list[str]) -> ConfigError:
    nearest = did_you_mean(transform.field, names, 0.5)
    return ConfigError(
        f"{subject} field `{transform.field}` for {transform.kind}. {nearest}"
        "Correct `transforms`, or run `tapgate discover` if the field is new."
    )


def check_routes(selection: Selection, settings: LoadSettings, warn: Callable[[str], None]) -> None:
    for stream in selection.streams.values():
        own = settings.of(stream.id)
        route = Route(stream.id, own.route)
        _check_route_fields(stream, route, own.transforms, warn)
        if stream.replication != "log_based":
            continue
        # A change log sends a delete with its key alone, and does not tell where an updated row was.
        keys = transformed_keys(stream.keys if own.keys is None else own.keys, own.transforms, stream.id)
        others = [f"`{name}`" for name in route.fields if name not in keys]
        if route.calls_python:
            others.insert(0, "Python")
        if others:
            raise ConfigError(
                f"Stream `{stream.id}` is log-based, so its deletes could not be routed by {others[0]}. "
                f"Route it by its name or by its keys ({', '.join(keys)})."
            )


def _check_route_fields(
    stream: SelectedStream, route: Route, transforms: tuple[Transform, ...], warn: Callable[[str], None]
) -> None:
    # A later rule may be meant for the streams that lack an earlier one's field.
    if len(route.rules) == 1:
        for name in route.rules[-1].fields:
            search = find_field(transformed_schema(stream.schema, transforms), name, exact=True)
            if not search.possible:
                close = did_you_mean(name, search.alternatives, 0.5)
                warn(
                    f"{stream.id}: its catalog has no field `{name}` to route by. "
                    f"{close}Records without it are kept aside"
                )
