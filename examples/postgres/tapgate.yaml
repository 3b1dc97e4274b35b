# Copies the `public` schema of a Postgres database into DuckDB. Put its address in .env beside this file:
#   SHOP_URL=postgresql://user:password@localhost:5432/shop
destinations:
  warehouse: {url: "duckdb:///warehouse.duckdb"}

sources:
  shop:
    tap: {package: meltanolabs-tap-postgres==0.10.0, command: tap-postgres}
    config: {sqlalchemy_url: "${SHOP_URL}", filter_schemas: [public]}
    select: ["public-*", "!public-audit_*"]
    contract: {columns: freeze-and-trim, types: freeze-and-discard, max_bad: 1%}
    numbers: decimal  # the tap declares `numeric` columns as plain numbers, which would become doubles
    streams:
      public-orders: {replication: incremental, replication_key: updated_at}
      public-customers: {replication: full_table, exclude: [password]}
