"""BigQuery: Avro load jobs into staging tables, then one transaction."""
