"""The asset `<source>/_catalog`."""

from typing import Any

import dagster as dg

from tapgate.assets.keys import catalog_key
from tapgate.assets.witness import Witness
from tapgate.model.errors import ConfigError
from tapgate.project.source import Source
from tapgate.resources.metadata import markdown_text


def catalog_asset(source: Source, witness: Witness, problem: ConfigError | None = None) -> dg.AssetsDefinition:
    description = "The streams that the source offers. Materialize it to discover them."
    if problem:
        description = f"**This source cannot sync.** {markdown_text(str(problem))}"

    @dg.asset(key=catalog_key(source), group_name=source.name, kinds={"singer"}, description=description)
    def discover(context: dg.AssetExecutionContext) -> dg.MaterializeResult[Any]:
        with witness.watching(context.op_execution_context) as observer:
            catalog = witness.catalog = source.discover(observer)
        try:
            selected = set(source.select(catalog).streams)
        except ConfigError as error:  # the catalog is what the user needs to mend the selection
            selected = set()
            context.log.warning(str(error))
        streams = dg.MetadataValue.table(
            [dg.TableRecord({"stream": stream, "selected": stream in selected}) for stream in catalog.streams],
            dg.TableSchema([dg.TableColumn("stream"), dg.TableColumn("selected", "bool")]),
        )
        return dg.MaterializeResult(
            data_version=dg.DataVersion(catalog.content_hash),
            metadata={"streams": len(catalog.streams), "selected": len(selected), "stream_list": streams},
        )

    return discover
