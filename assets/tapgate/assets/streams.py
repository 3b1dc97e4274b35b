"""The assets `<source>/<stream>`, all fed by one tap process."""

from collections.abc import Collection, Generator, Iterator, Mapping
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any

import dagster as dg
from pydantic import Field

from tapgate.assets.checks import NEVER_LOADED, check_specs, verdicts
from tapgate.assets.events import check_events, load_events
from tapgate.assets.keys import catalog_key, stream_keys
from tapgate.assets.witness import Witness
from tapgate.destinations.interface import Destination
from tapgate.loading.stored import stored_report
from tapgate.model.errors import ConfigError
from tapgate.model.observer import Observer
from tapgate.project.options import parse_run_contract
from tapgate.project.source import Source
from tapgate.resources import metadata
from tapgate.resources.duckdb import store_of
from tapgate.resources.failure import fail


class SyncConfig(dg.Config):
    full_refresh: bool = Field(False, description="Ignore bookmarks, and rebuild the tables if the run succeeds.")
    contract: str = Field("", description="Overrides for this run: a mode, or such as `columns=evolve,max_bad=1%`.")


@dataclass(frozen=True)
class KnownStreams:
    """What can be told of a source's streams without running its tap."""

    keys: dict[str, dg.AssetKey]  # of every stream, selected or not
    selected: dict[str, str | None]  # each with the description in its schema
    problem: ConfigError | None = None


def known_streams(source: Source) -> KnownStreams:
    """Without a usable catalog, these are the streams that the settings name."""
    problem = None
    try:
        if (catalog := source.known_catalog(allow_stale=True)) is not None:
            selected = {
                stream: each.schema.get("description") for stream, each in source.select(catalog).streams.items()
            }
            return KnownStreams(stream_keys(source, catalog.streams), selected)
    except ConfigError as error:
        problem = error
    named = source.options.streams or {}
    return KnownStreams(stream_keys(source, named), dict.fromkeys(named), problem)


def sync_op_name(source: Source) -> str:
    return f"{source.name}_streams"


def stream_assets(source: Source, known: KnownStreams, witness: Witness) -> dg.AssetsDefinition:
    keys = {stream: known.keys[stream] for stream in known.selected}

    @dg.multi_asset(
        name=sync_op_name(source),
        # Dagster would give a stream `orders_contract` the output name of the `contract` check of `orders`.
        outs={f"_{key.path[-1]}": _out(source, stream, key, known.selected[stream]) for stream, key in keys.items()},
        deps=[catalog_key(source)],
        check_specs=[spec for key in keys.values() for spec in check_specs(key)],
        required_resource_keys={source.destination_name},
        can_subset=True,
    )
    def streams(context: dg.AssetExecutionContext, config: SyncConfig) -> Iterator[Any]:
        step = _Step(source, known.keys, witness, context.op_execution_context)
        outputs, checks = context.selected_asset_keys, context.selected_asset_check_keys
        asked = [stream for stream, key in keys.items() if key in outputs]
        if asked:
            checks = yield from step.sync(config, None if len(asked) == len(keys) else asked, outputs, checks)
        yield from step.check_stored(checks)

    return streams


def sync_op(source: Source, witness: Witness) -> dg.OpDefinition:
    """Syncs a source none of whose streams is known yet."""

    @dg.op(name=sync_op_name(source), required_resource_keys={source.destination_name}, out={})
    def streams(context: dg.OpExecutionContext, config: SyncConfig) -> Iterator[Any]:
        yield from _Step(source, {}, witness, context).sync(config, None, set(), set())

    return streams


def _out(source: Source, stream: str, key: dg.AssetKey, description: object) -> dg.AssetOut:
    return dg.AssetOut(
        key=key,
        is_required=False,
        io_manager_key=source.destination_name,
        group_name=source.name,
        kinds={"singer", "duckdb"},
        description=metadata.markdown_text(description if isinstance(description, str) else f"Stream {stream}"),
        metadata={metadata.SOURCE: source.name, metadata.STREAM: stream, metadata.DATASET: source.dataset},
    )


@dataclass(frozen=True)
class _Step:
    source: Source
    keys: Mapping[str, dg.AssetKey]
    witness: Witness
    context: dg.OpExecutionContext

    def sync(
        self,
        config: SyncConfig,
        streams: Collection[str] | None,
        outputs: AbstractSet[dg.AssetKey],
        checks: AbstractSet[dg.AssetCheckKey],
    ) -> Generator[Any, None, AbstractSet[dg.AssetCheckKey]]:
        """Returns the checks of streams that the run did not read."""
        with self.witness.watching(self.context) as observer:
            contract = parse_run_contract([config.contract], "run config `contract`")
            destination = self._destination(observer)
            report = self.source.sync(destination, observer, streams, contract, config.full_refresh)
        self.witness.report, self.witness.error = report, report.error
        keys = stream_keys(self.source, report.streams) | dict(self.keys)
        yield from load_events(report, destination, keys, outputs)
        yield from check_events(report, destination.dataset, keys, outputs, checks)
        if blamed := report.stopped and {keys[stream] for stream, each in report.streams.items() if each.failure}:
            # The other tables are as they were. Left out, their checks would show as failed.
            yield from self.check_stored([check for check in checks if check.asset_key not in blamed])
        if report.error:
            fail(report.error)
        read = {keys[stream] for stream in report.streams}
        if gone := sorted(key.to_user_string() for key in outputs - read):
            self.context.log.warning(f"The source no longer offers {', '.join(gone)}. Reload the definitions.")
        return {check for check in checks if check.asset_key not in read}

    def check_stored(self, checks: Collection[dg.AssetCheckKey]) -> Iterator[dg.AssetCheckResult]:
        """Evaluates each stream's last committed run, without starting the tap."""
        wanted = {check.asset_key for check in checks}
        for stream, key in self.keys.items():
            if key not in wanted:
                continue
            with self.witness.watching(self.context) as observer:
                destination = self._destination(observer)
                stored = stored_report(destination, self.source.name, stream)
            found = verdicts(stored, destination.dataset) if stored else {}
            yield from (found.get(each.name, NEVER_LOADED).result(each) for each in checks if each.asset_key == key)

    def _destination(self, observer: Observer) -> Destination:
        io_manager = getattr(self.context.resources, self.source.destination_name)
        return store_of(io_manager).open(self.source.dataset, observer)
