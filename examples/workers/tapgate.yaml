# The same file on every machine. docs/guides/scale-out.md explains it.
workers:
  broker: "${BROKER_URL}"
  storage: "${STORAGE_URL}"

destinations:
  warehouse: {url: "${WAREHOUSE_URL}"}

sources:
  shop:
    tap: {package: meltanolabs-tap-postgres==0.10.0, command: tap-postgres, processes: 4}
    config: {sqlalchemy_url: "${SHOP_URL}"}
    select: ["public-*"]
    schedule: "*/15 * * * *"
