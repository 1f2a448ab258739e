import pytest

from tests.jobs.transfer.test_s3_sync import Bucket


@pytest.fixture
def bucket(ec2, monkeypatch):
    monkeypatch.setenv("LAUNCHER_INSTANCE_PROFILE", "launcher-data")
    return Bucket(ec2)
