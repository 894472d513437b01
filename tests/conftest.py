"""Settings for every test: repeatable examples, and no contact with a real cloud."""

import os

from hypothesis import HealthCheck, settings

# A first example may compile a kernel, so no example is judged by its time.
settings.register_profile(
    "fastglm",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("fastglm")

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
)
