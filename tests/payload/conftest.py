import pytest

from tests.payload.lab import Lab

LAB = pytest.StashKey[Lab]()


@pytest.fixture(scope="session")
def lab(request, tmp_path_factory):
    lab = request.config.stash[LAB] = Lab(tmp_path_factory.mktemp("lab"))
    yield lab
    lab.close()


def pytest_runtest_teardown(item, nextitem):
    """The lab's tests run in a row. Those after them should have its memory."""
    if LAB in item.config.stash and "lab" not in getattr(nextitem, "fixturenames", ()):
        item.config.stash[LAB].close()
