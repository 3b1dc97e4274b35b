"""BigQuery: Avro load jobs into staging tables, then one transaction."""

from tapgate.core.dataframes import allow_numpy

allow_numpy()  # for `avro_blocks`
