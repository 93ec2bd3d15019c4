"""What Claude Code's tools and prompts, Codex's patches and Cursor's payloads raise through a hook."""

import json
import re
import subprocess
import sys

import pytest

from enforcer.hooks import client
from ingest.harnesses import HARNESSES
from tests.helpers.box import NO_ENV, forbid
from tests.helpers.harnesses import FOLDERS
from tests.helpers.support import sql

POLICY = """
permit (principal, action in [
  Box::Action::"fs:read", Box::Action::"fs:write", Box::Action::"fs:delete", Box::Action::"fs:move"
], resource) when { context.input has workspace_path };
permit (principal, action in [Box::Action::"tool:call", Box::Action::"shell:exec"], resource);
permit (principal, action in [Box::Action::"net:connect", Box::Action::"http:request"], resource)
when { context.input.host == "good.example" };
@id("lock") forbid (principal, action == Box::Action::"fs:write", resource) when { context.input.path like "*.lock" };
"""
POLICY += NO_ENV + forbid("server", "mcp:call", 'context.input.server == "crm"')


class Harness:
    def __init__(self, state, workspace):
        self.state, self.workspace = state, workspace

    def send(self, payload, harness="claude-code"):
        """The rule or the gate that blocks it, or None."""
        command = [sys.executable, "-IS", client.__file__, harness, self.state, self.workspace]
        done = subprocess.run(command, input=json.dumps(payload), capture_output=True, text=True, timeout=60)
        assert done.returncode == (2 if done.stderr else 0)
        return re.search(r"\[(?:policy: )?(.*?)\]", done.stderr)[1] if done.stderr else None

    def call(self, tool, harness="claude-code", **arguments):
        payload = {"hook_event_name": "PreToolUse", "tool_name": tool, "tool_input": arguments}
        return self.send(payload | {"cwd": str(self.workspace)}, harness)

    def prompt(self, text):
        return self.send({"hook_event_name": "UserPromptSubmit", "prompt": text, "cwd": str(self.workspace)})

    def files(self):
        query = "SELECT action, input ->> 'workspace_path', result FROM files JOIN events USING (seq, action)"
        return [" ".join(map(str, row.values())) for row in sql(self.state, f"{query} ORDER BY seq")]


@pytest.fixture
def harness(serve, tmp_path):
    for name in ("w/.env", "w/a.py", "w/my app/.env", "w/uv.lock", "outside/a"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return Harness(serve(POLICY).state, tmp_path / "w")


def test_a_searchs_glob_is_judged(harness):
    outside = harness.workspace.parent / "outside"
    assert harness.call("Glob", pattern="**/*.py") is None
    for pattern in (f"{outside}/*", "../outside/*", "{.,../outside}/*", "~/*"):
        assert harness.call("Glob", pattern=pattern) == "default-deny"
    assert harness.call("Glob", pattern="../../outside/*", path="my app") == "default-deny"
    assert harness.call("Grep", pattern="a", glob="*.{py,md}") is None
    for glob in (".env", "*.py,.env", "*.py .e*", "{a,.env}", "my?app/.env"):
        assert harness.call("Grep", pattern="a", glob=glob) == "no_env"
    assert harness.call("Grep", pattern="a", glob="a " * 21) == "enforcement:not-understood"


def test_a_monitors_websocket_is_a_request(harness):
    assert harness.call("Monitor", ws={"url": "wss://good.example/feed"}) is None
    assert harness.call("Monitor", ws={"url": "ws://evil.example"}) == "default-deny"
    assert harness.call("Monitor", ws={"url": "wss://good.example"}, command="cat .env") == "no_env"
    assert harness.call("Monitor", ws="wss://good.example") == harness.call("Monitor") == "enforcement:not-understood"
    first = "SELECT target FROM decisions WHERE action = 'http:request' ORDER BY seq LIMIT 1"
    assert sql(harness.state, first) == [{"target": "good.example:443/feed"}]


def test_a_tool_that_uploads_a_file_reads_it_and_is_still_a_tool_call(harness):
    assert harness.call("Artifact", file_path="a.py") is harness.call("Artifact", action="list") is None
    assert sql(harness.state, "SELECT tool FROM tool_calls") == [{"tool": "Artifact"}] * 2
    assert harness.call("Artifact", file_path=".env") == "no_env"
    assert harness.call("Artifact", action="upload_asset", file_paths=["a.py", ".env"]) == "no_env"
    assert harness.call("Artifact", action="read_asset", asset_id="1", out_dir="../outside") == "default-deny"
    assert harness.call("Artifact", file_paths=[3]) == "enforcement:not-understood"
    assert harness.call("Projects", local_path=".env") == harness.call("Workflow", scriptPath=".env") == "no_env"
    assert harness.call("ReadMcpResourceTool", server="crm", uri="a://b") == "server"
    assert harness.call("ReadMcpResourceTool", server="wiki", uri="a://b") is None


def test_each_of_claude_codes_tools_that_names_a_file_a_command_or_a_server_is_mapped():
    types = (FOLDERS["claude-code"] / "../@anthropic-ai/claude-code/sdk-tools.d.ts").read_text()
    inputs = re.findall(r"^export interface (\w+)Input \{\n(.*?)^\}", types, re.MULTILINE | re.DOTALL)
    telling = re.compile(r"^  (\w*([Pp]aths?|dir)|command|ur[il])\??:", re.MULTILINE)
    names = {name.removeprefix("File") for name, fields in inputs if telling.search(fields)}
    mapped = HARNESSES["claude-code"].tools | HARNESSES["claude-code"].side_effects
    assert "Read" in names
    assert names - {name.removesuffix("Tool") for name in mapped} == {"EnterWorktree"}  # It only changes directory.


def test_a_prompt_is_judged_by_the_files_that_it_mentions_and_is_not_recorded(harness):
    for text in ("@.env", "see @.env, please", "a\n@./.env#L1-2", '@"my app/.env"', "好。@.env", "@a.py @x/../.env"):
        assert harness.prompt(text) == "no_env"
    assert harness.prompt("@../outside") == "default-deny"
    assert harness.prompt("@a " * 10_001) == "enforcement:not-understood"
    before = len(harness.files())
    assert harness.prompt("private words: me@.env, @nobody, .env, @\0") is None
    assert harness.prompt('private words on @a.py? And @a.py, in @"my app"') is None
    assert harness.files()[before:] == ["fs:read my app completed", "fs:read a.py completed"]
    assert "private words" not in str(sql(harness.state, "FROM events"))


def test_a_patch_that_moves_a_file_onto_another_writes_that_one(harness):
    def move(source, destination):
        return harness.call("apply_patch", "codex", command=f"*** Update File: {source}\n*** Move to: {destination}")

    assert move("a.py", "uv.lock") == "lock"
    assert [line.rpartition(" ")[0] for line in harness.files()] == [
        *("fs:move a.py", "fs:read a.py", "fs:delete uv.lock", "fs:move uv.lock", "fs:write uv.lock")
    ]
    (harness.workspace / "link").symlink_to(".env")
    assert move("link", "b") == "no_env"
    assert harness.call("apply_patch", "codex", command="*** Move to: b") == "enforcement:not-understood"


def test_cursors_payloads_are_decided_by_claude_codes_hook(harness):
    def send(event, **fields):
        common = {"conversation_id": "c", "workspace_roots": [str(harness.workspace)], "cwd": "", "tool_use_id": "1"}
        return harness.send({"hook_event_name": event} | common | fields)

    shell = {"tool_name": "Shell", "tool_input": {"command": "false", "working_directory": ""}}
    assert send("preToolUse", **shell) is send("postToolUse", **shell, tool_output='{"exitCode": 1}') is None
    assert sql(harness.state, "SELECT session, program, status FROM commands") == [
        {"session": "c", "program": "false", "status": 1}
    ]
    assert send("preToolUse", tool_name="Task", tool_input={}) is None
    assert send("preToolUse", tool_name="Shell", tool_input={"command": "cat .env"}) == "no_env"
    assert send("preToolUse", tool_name="Read", tool_input={"file_path": ".env"}) == "no_env"
    assert send("preToolUse", tool_name="Write", tool_input={"path": "uv.lock"}) == "lock"
    assert send("preToolUse", tool_name="Delete", tool_input={"file_path": "../outside/a"}) == "default-deny"
    assert send("beforeSubmitPrompt", prompt="hello", attachments=[]) is None
    assert send("beforeSubmitPrompt", prompt="a", attachments=[{"type": "file", "file_path": ".env"}]) == "no_env"
