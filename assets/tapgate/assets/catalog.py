"""The asset `<source>/_catalog`."""

from collections.abc import Iterator
from typing import Any

import dagster as dg
from pydantic import Field

from tapgate.assets.checks.drift import drift_result, drift_spec, not_compared
from tapgate.assets.dagster_compat import CheckError
from tapgate.assets.keys import catalog_key, catalog_spec, customized, downstream_assets
from tapgate.assets.run_outcome import RunOutcome
from tapgate.assets.shared_catalog import sharing_catalog
from tapgate.assets.watched import WatchedDestination
from tapgate.core.errors import ConfigError, TapgateError
from tapgate.core.report import Observer
from tapgate.project.drift_review import Review, review_catalog, stored_review
from tapgate.project.source import Source
from tapgate.resources.reports import markdown_text
from tapgate.singer.catalog import Catalog

PAUSE_REASON = "pause_reason"
_WAIT_SECONDS = 60


class DiscoverConfig(dg.Config):
    accept: bool = Field(False, description="Accept the schema that the source offers now, which ends a pause.")


def catalog_op_name(source: Source) -> str:
    return f"{source.name}_catalog"


def catalog_asset(source: Source, run_outcome: RunOutcome, problem: ConfigError | None = None) -> dg.AssetsDefinition:
    description = "The streams that the source offers. Materialize it to discover them."
    if problem:
        description = f"**This source cannot sync.** {markdown_text(str(problem))}"
    spec = customized(source, catalog_spec(source).replace_attributes(description=description, skippable=True))

    @dg.multi_asset(name=catalog_op_name(source), specs=[spec], check_specs=[drift_spec(spec.key)], can_subset=True)
    def discover(context: dg.AssetExecutionContext, config: DiscoverConfig) -> Iterator[Any]:
        with run_outcome.watching(context.op_execution_context) as observer:
            with sharing_catalog(context.instance, source):
                cached = None if source.options.catalog else source.known_catalog(allow_stale=True)
                catalog = run_outcome.catalog = source.discover(observer) if context.selected_asset_keys else None
            review = _review(context, source, catalog, cached, config.accept, observer)
        if catalog is not None:
            yield _materialization(context, source, catalog, review)
        if isinstance(review, Review):
            run_outcome.review = review
        if context.selected_asset_check_keys:
            yield _check(context, source, review)

    return discover


def _review(
    context: dg.AssetExecutionContext,
    source: Source,
    catalog: Catalog | None,
    cached: Catalog | None,
    accept: bool,
    observer: Observer,
) -> Review | str:
    """Review the catalog, or say why that cannot be done.

    Discovery goes on, as it is of use before a destination is ready.
    """
    try:
        destination = WatchedDestination(source, context, _WAIT_SECONDS, observer).destination
        if catalog is None:
            return stored_review(source, destination)
        return review_catalog(source, destination, catalog, cached, accept)
    except TapgateError as error:
        if accept:
            raise
        observer.warning(why := f"The catalog of {source.name} was not compared with the accepted one. {error}")
        return why


def _materialization(
    context: dg.AssetExecutionContext, source: Source, catalog: Catalog, review: Review | str
) -> dg.MaterializeResult[Any]:
    try:
        selected = set(source.select(catalog).streams)
    except ConfigError as error:  # the catalog is what the user needs to mend the selection
        selected = set()
        context.log.warning(str(error))
    streams = dg.MetadataValue.table(
        [dg.TableRecord({"stream": stream, "selected": stream in selected}) for stream in catalog.streams],
        dg.TableSchema([dg.TableColumn("stream"), dg.TableColumn("selected", "bool")]),
    )
    metadata: dict[str, Any] = {"streams": len(catalog.streams), "selected": len(selected), "stream_list": streams}
    if isinstance(review, str):
        reason = recorded_pause(context.instance, source)
    else:
        reason = review.finding.pause_reason(source.name) if review.finding and review.finding.paused else None
    return dg.MaterializeResult(
        asset_key=catalog_key(source),
        data_version=dg.DataVersion(catalog.content_hash),
        metadata=metadata | ({PAUSE_REASON: reason} if reason else {}),
    )


def recorded_pause(instance: dg.DagsterInstance, source: Source) -> str | None:
    """Return the pause that the last discovery left in Dagster, for when the destination cannot be asked."""
    event = instance.get_latest_materialization_event(catalog_key(source))
    reason = event and event.asset_materialization and event.asset_materialization.metadata.get(PAUSE_REASON)
    return str(reason.value) if reason else None


def _check(context: dg.AssetExecutionContext, source: Source, review: Review | str) -> dg.AssetCheckResult:
    if isinstance(review, str):
        return not_compared(catalog_key(source), review)
    streams = {change.stream for change in review.finding.changes} if review.finding else set()
    try:
        repository = context.repository_def
    except CheckError:  # a command's run holds only this source
        return drift_result(catalog_key(source), source.name, review, None)
    return drift_result(catalog_key(source), source.name, review, downstream_assets(repository, source, streams))
