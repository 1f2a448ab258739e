from functools import partial

import pytest

from tests.rigs.workstations import start_workstations


@pytest.fixture
def machines(ec2, monkeypatch):
    return partial(start_workstations, ec2, monkeypatch)
