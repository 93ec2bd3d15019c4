"""Shell lines through `enforcer hook`, against a real `serve`."""

import json
import subprocess

import pytest

from ingest.tools.grammar import MAX_LINE_BYTES
from tests.helpers.box import PERMIT_ALL
from tests.helpers.support import ENFORCER, assert_replays

GUARDS = """
@id("lock") forbid (principal, action, resource) when { changes("*/uv.lock") };
@id("secret") forbid (principal, action in [Box::Action::"fs:read", Box::Action::"fs:delete"], resource)
when { context.input.path like "*.pem" || context.input.path like "*/.env" };
"""
AFTER_A_DELETION = """
@id("deleted") forbid (principal, action == Box::Action::"shell:exec", resource)
when { context.input.program == "true" } when temporal { formerly within 1h deleted("*") };
"""


@pytest.fixture
def ask(tmp_path, write):
    """Why the hook blocks a line, or nothing."""
    for name in ("new", "old", ".env", "app/lib/uv.lock", "node_modules/p/.env", "many/key.pem"):
        (tmp_path / "w" / name).parent.mkdir(parents=True, exist_ok=True)
        write(f"w/{name}", "")

    def ask(line):
        call = {"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": line}}
        payload = json.dumps(call | {"session_id": "s", "cwd": str(tmp_path / "w")})
        command = [ENFORCER, "hook", "claude-code", "--state", tmp_path / "state"]
        done = subprocess.run(command, input=payload, capture_output=True, text=True, cwd=tmp_path / "w", timeout=60)
        assert done.returncode == (2 if done.stderr else 0)
        return done.stderr

    return ask


def test_one_rule_guards_a_file_and_ordinary_work_goes_on(ask, serve):
    serve(PERMIT_ALL + GUARDS)
    changes = ("mv new app/lib/uv.lock", "rm -r app", "git mv app x", "cp -r app x", "find . -name '*.lock' -delete")
    assert [line for line in changes if "lock]" not in ask(line)] == []
    assert ask("rm -rf node_modules; grep -r a .; find . -name '*.pyc' -delete; cat app/lib/uv.lock") == ""


def test_a_replacement_is_no_deletion(ask, serve):
    serve(PERMIT_ALL + AFTER_A_DELETION)
    assert ask("install new old; ln -f new old; sed -i s/a/b/ old; mv new old; true") == ""
    assert "deleted]" in ask("rm old; true")


def test_a_line_is_decided_up_to_a_limit_and_refused_past_it(ask, serve, write):
    server = serve(PERMIT_ALL + GUARDS)
    for number in range(1000):
        write(f"w/many/f{number}", "")
    assert "secret]" in ask("cat many/*")
    assert ask("cat many/f*") == ""
    assert "limit of 10,000 requests on files" in ask("cat" + " many/f*" * 11)
    # Each of these quotes is five characters in `command`, so the request is well over a megabyte.
    longest = 'echo "' + "'" * (MAX_LINE_BYTES - 7) + '"'
    assert ask(longest) == ""
    assert "limit of 262,144 bytes" in ask(longest + " ")
    server.stop()
    assert_replays(server.state)
