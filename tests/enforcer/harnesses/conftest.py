import pytest

pytest.register_assert_rewrite("tests.helpers.harnesses")

from tests.helpers.harnesses import Project  # noqa: E402


@pytest.fixture
def project(box):
    made = Project(box)
    yield made
    made.close()
