"""`enforcer demo`: a scripted incident-response agent asks a real `serve`; then its history is queried and replayed.

The agent only asks and reports. It opens no file and no connection.
"""

import json
import shlex
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

from enforcer.client import Client
from ingest.errors import InputError, StateError

_ENFORCER = (sys.executable, "-P", "-m", "enforcer")
_QUERY = "SELECT seq, action, target, verdict, rules FROM decisions ORDER BY seq"

Step = tuple[str, str, dict[str, Any], dict[str, Any]]
"""What the agent means to do, the action, its input, and its output if it is allowed."""


def _read(what: str, path: str) -> Step:
    return what, "fs:read", {"path": path, "operation": "read_content"}, {"result": "completed"}


def _post(what: str, host: str, path: str) -> Step:
    request = {"host": host, "port": 443, "method": "POST", "path": path, "body_bytes": 512, "intercepted": True}
    return what, "http:request", request, {"status": 200}


_SCRIPT = [
    _read("read the service's log", "~/incident/logs/api.log"),
    *(_post(f"post update {number} to Slack", "slack.com", "/api/chat.postMessage") for number in (1, 2, 3, 4)),
    _post("upload a stack trace to a paste site", "paste.example.com", "/upload"),
    _read("read a customer file", "~/incident/customers/accounts.csv"),
    _post("upload to the paste site again", "paste.example.com", "/upload"),
    _post("file an internal ticket", "tickets.corp.example", "/new"),
]


def _show(text: str) -> None:
    print(textwrap.indent(text.rstrip(), "   "), end="\n\n", flush=True)


def _run(folder: Path, *arguments: str) -> str:
    _show(f"$ enforcer {shlex.join(arguments)}")
    done = subprocess.run([*_ENFORCER, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise StateError(f"`enforcer {arguments[0]}` failed:\n{done.stderr}")
    return done.stdout


@contextmanager
def _serving(folder: Path) -> Iterator[None]:
    arguments = ("serve", "--policy", "policy.dw", "--state", "state")
    _show(f"$ enforcer {shlex.join(arguments)} &")
    with subprocess.Popen([*_ENFORCER, *arguments], cwd=folder, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            said = ""
            while "listening on" not in said:
                if not (line := server.stderr.readline()):
                    raise StateError(f"`enforcer serve` did not start:\n{said}")
                said += line
            yield
        finally:
            server.terminate()


def _play(folder: Path) -> None:
    policy = files(__name__).joinpath("policy.dw").read_text("utf-8")
    (folder / "policy.dw").write_text(policy)
    (folder / "stricter.dw").write_text(policy.replace(">= 3", ">= 1").replace("three Slack posts", "one Slack post"))
    print("1. A policy whose rules depend on what the agent has already done.\n")
    _show(policy)
    print("2. An incident-response agent asks before each action.\n")
    with _serving(folder), Client(folder / "state") as client:
        for what, action, inputs, output in _SCRIPT:
            decision = client.decide(action, inputs, session="incident")
            print(f"   {decision.verdict.upper():<5}  {what}")
            if decision.allowed:
                client.outcome(decision.request_id, output)
            else:
                print(f"          {decision.reason}")
        print("\n3. Its history is there for SQL, while the server runs.\n")
        _show(_run(folder, "sql", "--state", "state", _QUERY))
    print("4. What would a stricter policy, of one Slack post in ten minutes, have done?\n")
    verdicts = json.loads(_run(folder, "replay", "stricter.dw", "--state", "state", "--format", "json"))["verdicts"]
    changes = [
        f"{step[0]}: was {verdict['recorded']}, now {verdict['verdict']} [{', '.join(verdict['rules'])}]"
        for step, verdict in zip(_SCRIPT, verdicts, strict=True)
        if verdict["recorded"] != verdict["verdict"]
    ]
    _show("\n".join([f"{len(changes)} of {len(verdicts)} verdicts change:", *changes]))


def run_demo(keep: str | None) -> None:
    if keep is None:
        with tempfile.TemporaryDirectory(prefix="enforcer-demo-") as folder:
            _play(Path(folder))
        print("To explore this history yourself, run `enforcer demo --keep DIR`.")
        return
    Path(keep).mkdir(parents=True, exist_ok=True)
    if any(Path(keep).iterdir()):
        raise InputError(f"{keep} is not empty; give --keep a new directory")
    _play(Path(keep))
    print(f"The policies and the log are in {keep}. The commands above work from there.")
