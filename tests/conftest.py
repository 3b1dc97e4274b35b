import os

os.environ.update(
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    DAGSTER_DISABLE_TELEMETRY="1",
    UV_PYTHON_DOWNLOADS="never",
)
