"""Where runs happen on other machines, `.tapgate/` is a copy of the catalog and asset names in Dagster's storage."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import dagster as dg

from tapgate.assets.dagster_compat import SyncInMemoryRunLauncher
from tapgate.project.catalog_cache import replace_file
from tapgate.project.source import Source
from tapgate.singer.catalog import Catalog


def runs_are_local(instance: dg.DagsterInstance) -> bool:
    return isinstance(instance.run_launcher, dg.DefaultRunLauncher | SyncInMemoryRunLauncher)


def fetch_catalog(instance: dg.DagsterInstance, source: Source) -> None:
    if not runs_are_local(instance):
        _fetch(instance, source)


def latest_catalog(instance: dg.DagsterInstance, source: Source) -> Catalog | None:
    """Give the last catalog of any machine, and write no file."""
    is_shared = not (runs_are_local(instance) or source.options.catalog)
    if is_shared and (text := _shared(instance, source).get(_keys(source)[0])):
        return Catalog.parse(text.partition("\n")[2], f"The shared catalog of {source.name}")
    return source.known_catalog(allow_stale=True)


@contextmanager
def sharing_catalog(instance: dg.DagsterInstance, source: Source) -> Iterator[None]:
    """Start the work from the latest discovery of any machine, and pass what it discovers on to the others."""
    if runs_are_local(instance):
        yield
        return
    before = _fetch(instance, source)
    try:
        yield
    finally:
        now = _shared(instance, source)
        # What another machine has discovered meanwhile is newer than what this work began with.
        news = {key: text for key, text in _own(source).items() if text != before.get(key) == now.get(key)}
        if news:
            instance.daemon_cursor_storage.set_cursor_values(news)


def _keys(source: Source) -> tuple[str, str]:
    return f"tapgate/{source.name}/catalog", f"tapgate/{source.name}/asset_names"


def _shared(instance: dg.DagsterInstance, source: Source) -> dict[str, str]:
    return dict(instance.daemon_cursor_storage.get_cursor_values(set(_keys(source))))


def _own(source: Source) -> dict[str, str]:
    catalog_key, names_key = _keys(source)
    own = {names_key: json.dumps(names, sort_keys=True)} if (names := source.asset_names.known()) else {}
    if not source.options.catalog:  # the user's own file comes with the project
        with suppress(OSError, UnicodeDecodeError):
            own[catalog_key] = source.catalog_file.read_text(encoding="utf-8")
    return own


def _fetch(instance: dg.DagsterInstance, source: Source) -> dict[str, str]:
    catalog_key, names_key = _keys(source)
    shared = _shared(instance, source)
    source.asset_names.adopt(json.loads(shared.get(names_key, "{}")))
    # Only a change is written, as that reloads the UI's definitions.
    if not source.options.catalog and shared.get(catalog_key) not in (None, _own(source).get(catalog_key)):
        replace_file(source.catalog_file, shared[catalog_key])
    return shared
