# Opens the demo: DAGSTER_HOME="$PWD/dagster_home" .venv/bin/dagster dev
load_from:
  - python_file:
      relative_path: examples/shop/definitions.py
      location_name: tapgate
