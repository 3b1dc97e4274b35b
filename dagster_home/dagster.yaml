telemetry:
  enabled: false

nux:
  enabled: false

# Runs of one source exclude each other by OS locks, so they need no queue.
run_coordinator:
  module: dagster.core.run_coordinator
  class: DefaultRunCoordinator
