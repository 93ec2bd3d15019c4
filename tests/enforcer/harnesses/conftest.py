import pytest

from tests.helpers.harnesses import Project


@pytest.fixture
def project(box):
    made = Project(box)
    yield made
    made.close()
