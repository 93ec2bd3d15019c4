import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import Server  # noqa: E402


@pytest.fixture(autouse=True)
def _private_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    monkeypatch.delenv("ENFORCER_TOKEN", raising=False)


@pytest.fixture(params=["incremental", "pydatalog"])
def engine(request):
    return request.param


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def serve(tmp_path, write):
    """Starts servers, by default on one state directory, and ends those that the test leaves running."""
    started = []

    def start(policy, *arguments, state=tmp_path / "state", wait=True, **options):
        started.append(Server(write("policy.dw", policy), state, *arguments, **options))
        return started[-1].ready() if wait else started[-1]

    yield start
    for server in started:
        server.kill()
        assert "Traceback" not in server.said
