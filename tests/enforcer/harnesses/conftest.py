import pytest

pytest.register_assert_rewrite("tests.harnesses")

from tests.harnesses import Project  # noqa: E402


@pytest.fixture
def project(box):
    made = Project(box)
    yield made
    made.close()
