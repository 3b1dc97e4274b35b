"""The sensors of a source."""

import dagster as dg

from tapgate.assets.sensors.drift import drift_sensor
from tapgate.assets.sensors.lag import lag_sensor
from tapgate.assets.sensors.state import state_sensor
from tapgate.assets.streams import KnownStreams
from tapgate.project.source import Source


def source_sensors(source: Source, known: KnownStreams) -> list[dg.SensorDefinition]:
    watches_lag = source.options.kafka and source.options.kafka.max_lag
    return [drift_sensor(source, known), state_sensor(source), *([lag_sensor(source)] if watches_lag else [])]
