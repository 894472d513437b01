"""Settings for every test: repeatable examples, and no contact with a real cloud."""

import os

import dask
import pytest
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


@pytest.fixture(scope="module", autouse=True)
def no_scheduler_is_left():
    """Dask's clients leave its `scheduler` setting behind if they close out of order."""
    yield
    dask.config.config.pop("scheduler", None)
