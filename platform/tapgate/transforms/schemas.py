"""What transforms make of a stream's JSON Schema and keys, and whether they fit its catalog."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from tapgate.core.errors import ConfigError
from tapgate.core.settings import (
    MAX_DEPTH,
    METADATA,
    Kind,
    LoadSettings,
    StreamSettings,
    Transform,
    glob_matches,
    metadata_name,
)
from tapgate.core.user_input import did_you_mean
from tapgate.schema import types as t
from tapgate.schema.field_names import FieldSet, normalised, steps_along
from tapgate.schema.jsonschema.from_row import row_schema
from tapgate.schema.jsonschema.nodes import SchemaError, parse_schema
from tapgate.schema.jsonschema.to_row import TypeChoices, declared_row
from tapgate.schema.values import Number
from tapgate.singer.selection import SelectedStream, Selection
from tapgate.singer.selection_fields import FieldSearch, find_field
from tapgate.transforms.routes import Route

Schema = dict[str, Any]

_PROBE = "\0"  # a name that no field has
_EDITED = ("properties", "items", "allOf", "anyOf", "oneOf")  # the keywords under which a transform changes things
_ORIGINAL = "_tapgate_original"
_JSON_TYPES = {bool: "boolean", int: "integer", Number: "number", str: "string"}


# The JSON Schema and the keys of a stream once its transforms have run.


def is_on(transform: Transform, names: Iterable[str]) -> bool:
    """Tell whether it changes one of these top-level fields."""
    return any(steps_along(transform.field, names, exact=not transform.hides))


def transformed_keys(keys: Sequence[str], transforms: Sequence[Transform], stream: str) -> tuple[str, ...]:
    """A key may be named as it arrives or as it is renamed."""
    names = list(keys)
    for transform in transforms:
        is_of_a_key = is_on(transform, names)
        is_harmless = transform.kind in (Kind.RENAME, Kind.HASH) and not transform.when
        if (is_of_a_key and not is_harmless) or (transform.to in keys and is_of_a_key):
            raise ConfigError(
                f"Stream {stream!r}: {transform.kind} on `{transform.field}` could make two keys one, or one key two. "
                "A key takes only RENAME and HASH, without `when`. Change the transform, or set other `keys`."
            )
        names = [transform.to if name == transform.field and transform.kind is Kind.RENAME else name for name in names]
    return tuple(names)


def hashes_of_keys(keys: Sequence[str], transforms: Sequence[Transform]) -> list[Transform]:
    """`keys` are named as the transforms leave them."""
    names, found = set(keys), []
    for transform in reversed(transforms):
        if transform.kind is Kind.RENAME and transform.to in names:
            names = names - {transform.to} | {transform.field}
        elif transform.kind is Kind.HASH and is_on(transform, names):
            found.append(transform)
    return found


def transformed_schema(schema: Schema, transforms: Sequence[Transform]) -> Schema:
    schema = _detached(schema) if transforms else schema
    for transform in transforms:
        try:
            schema = _Editor(schema, transform).edited(schema, transform.field, 0)
        except SchemaError:
            break  # whoever reads the schema next reports it
    return schema


class _Editor:
    def __init__(self, root: Schema, transform: Transform) -> None:
        self._root = root
        self._transform = transform

    def edited(self, node: Any, path: str, depth: int) -> Any:
        """A copy. What a reference names is copied in, since other fields may share it."""
        if not isinstance(node, dict) or depth > MAX_DEPTH // 10:
            return node
        node = dict(node)
        if (referred := _referred(node.get("$ref"), self._root)) is not None:
            del node["$ref"]
            node["allOf"] = [referred, *node.get("allOf", ())]
        for keyword in ("allOf", "anyOf", "oneOf"):
            if isinstance(node.get(keyword), list):
                node[keyword] = [self.edited(branch, path, depth + 1) for branch in node[keyword]]
        if "items" in node:
            node["items"] = self.edited(node["items"], path, depth + 1)
        if isinstance(node.get("properties"), dict) and node["properties"]:
            properties = node["properties"] = dict(node["properties"])
            for name, rest in list(steps_along(path, properties, exact=not self._transform.hides)):
                if rest is None:
                    self._change(node, name)
                else:
                    node["properties"][name] = self.edited(properties[name], rest, depth + 1)
            if self._transform.kind is Kind.SET and "." not in path and path not in properties:
                self._change(node, path)
        return node

    def _change(self, parent: Schema, name: str) -> None:
        transform, properties = self._transform, parent["properties"]
        old = properties.get(name)
        if transform.kind in (Kind.RENAME, Kind.DROP) and isinstance(parent.get("required"), list):
            was_required = name in parent["required"]
            parent["required"] = [other for other in parent["required"] if other != name]
            if was_required and transform.to and not transform.when:
                parent["required"].append(transform.to)
        match transform.kind:
            case Kind.RENAME if transform.when:
                properties[transform.to] = old
            case Kind.RENAME:
                kept = ((other, own) for other, own in properties.items() if other != transform.to)
                parent["properties"] = {transform.to if other == name else other: own for other, own in kept}
            case Kind.DROP if not transform.when:
                del properties[name]
            case Kind.PARSE_JSON:
                properties[name] = {}
            case Kind.SET if old is not None and transform.when:
                properties[name] = self._without_rules(old)
            case Kind.SET if transform.origin:
                properties.pop(name, None)
                if declared := METADATA[metadata_name(transform.origin)]:
                    properties[name] = declared
            case Kind.SET:
                kind = _JSON_TYPES.get(type(transform.value))
                properties[name] = {"type": [kind, "null"]} if kind else {}
            case Kind.HASH | Kind.MASK_HIDDEN | Kind.MASK_STRING:
                properties[name] = {"type": ["string", "number", "null"] if transform.when else ["string", "null"]}
            case Kind.SET_NULL | Kind.MASK_NUMBER | Kind.MASK_DATE:
                properties[name] = self._without_rules(old)

    def _without_rules(self, field: Any) -> Any:
        own = self._root.get("properties")
        probed = self._root | {"properties": {**(own if isinstance(own, dict) else {}), _PROBE: field}}
        found = declared_row(parse_schema(probed).root, TypeChoices()).base_fields()[_PROBE]
        return row_schema(t.Struct((found,)), [], (), lambda _: None)["properties"][_PROBE]


def _detached(schema: Schema) -> Schema:
    """A field may be declared by a reference to another. That then leads to a copy, which no transform changes."""
    places = tuple(f"#/{keyword}/" for keyword in _EDITED)
    is_needed = False

    def redirected(node: Any) -> Any:
        nonlocal is_needed
        if isinstance(node, list):
            return [redirected(item) for item in node]
        if not isinstance(node, dict):
            return node
        copy = {key: redirected(value) for key, value in node.items()}
        if _referred(node.get("$ref"), schema) is not None and node["$ref"].startswith(places):
            copy["$ref"], is_needed = f"#/$defs/{_ORIGINAL}{node['$ref'][1:]}", True
        return copy

    moved: Schema = redirected(schema)
    if not is_needed:
        return schema
    definitions = moved["$defs"] if isinstance(moved.get("$defs"), dict) else {}
    return moved | {"$defs": definitions | {_ORIGINAL: {key: moved[key] for key in _EDITED if key in moved}}}


def _referred(reference: Any, root: Schema) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    node: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(unquote(step).replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


# Whether a source's transforms fit its catalog. A mask that misses its field would let the clear values in.


def check_transforms(selection: Selection, settings: LoadSettings) -> None:
    """A transform of the source or of a glob must fit one of its streams, and a stream's own must fit that one."""
    of_shared: list[tuple[str, Transform, FieldSearch]] = []
    for stream in selection.streams.values():
        own = settings.of(stream.id).transforms
        shared = [transform for level in settings.shared_by(stream.id) for transform in level.transforms]
        transformed_keys(stream.keys, own, stream.id)
        _check_replication_key(stream, own)
        for transform, search in _searches(stream.schema, own):
            _check_rename(stream, transform)
            if transform in shared:
                of_shared.append((stream.id, transform, search))
            elif not search.possible:
                raise _no_such_field(f"Stream `{stream.id}` has no", transform, search.alternatives)
    for glob, level in [(None, settings.defaults), *settings.globs.items()]:
        streams = {id: entry for id, entry in selection.catalog.streams.items() if not glob or glob_matches(glob, id)}
        for transform in level.transforms if streams else ():
            if transform.is_alias or transform.kind is Kind.SET or (glob and transform in settings.defaults.transforms):
                continue
            found = [search for id, searched, search in of_shared if searched == transform and id in streams]
            found += [_search(stream.schema, transform) for stream in streams.values()]
            if not any(search.possible for search in found):
                subject = f"No stream that `{glob}` matches has the" if glob else "No stream has the"
                raise _no_such_field(subject, transform, [name for search in found for name in search.alternatives])


def check_hiding(settings: Iterable[StreamSettings]) -> None:
    """Refuse settings that would carry an excluded field past `exclude`, or mask one field in two ways."""
    for own in settings:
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
        if selection.kind == "database" and own.write != "append" and own.key_scope != "table":
            others = []  # the commit finds each key's row, and an update is read whole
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
