"""A harness's side of a hook."""

import json
import subprocess
import sys

from enforcer.hooks import client


def payload(tool, arguments, event="PreToolUse", id_="1", cwd="/w", **more):
    named = {"hook_event_name": event, "tool_name": tool, "tool_input": arguments, "tool_use_id": id_, "cwd": cwd}
    return json.dumps(named | {"session_id": "s"} | more, indent=1)


def hook(state, text, harness="claude-code"):
    """Why it blocks, or nothing."""
    command = [sys.executable, "-IS", client.__file__, harness, state, "/w"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
    answer = {"decision": "block", "reason": done.stderr.rstrip("\n")} if done.stderr else {}
    assert (done.returncode, json.loads(done.stdout)) == (2 if done.stderr else 0, answer)
    return done.stderr
