"""An operator with a home and a project, who runs the real `enforcer run`."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from ingest.log.union import opened
from ingest.log.views import CREATE_VIEWS
from tests.helpers.as_nobody import NOBODY
from tests.helpers.hosts import AUTHORITY
from tests.helpers.support import ENFORCER, ROOT, eventually

PERMIT_ALL = "permit (principal, action, resource);\n"
NO_ENV = """
@id("no_env") @description("It holds credentials.")
forbid (principal, action == Box::Action::"fs:read", resource) when { context.input.path like "*/.env" };
"""
SECRET = "the-secret-in-dot-env"
PYTHON = sys.executable
PREFIXES = sorted({os.path.realpath(sys.prefix), os.path.realpath(sys.base_prefix)} - {"/usr", "/usr/local"})
SLOWNESS = float(os.environ.get("TEST_SLOWNESS", "1"))
"""How many times longer to wait for things, on an emulated machine."""


def forbid(id_, action, when="true", temporal=None):
    past = f" when temporal {{ {temporal} }}" if temporal else ""
    return f'@id("{id_}") forbid (principal, action == Box::Action::"{action}", resource) when {{ {when} }}{past};\n'


def processes_in(folder):
    """Those that have `folder` in their command line or as their working directory."""
    found = {}
    if sys.platform != "linux":
        import psutil

        lines = {
            p.pid: (" ".join(p.info["cmdline"] or ()), p.info["cwd"]) for p in psutil.process_iter(["cmdline", "cwd"])
        }
        return {pid: line for pid, (line, cwd) in lines.items() if line and str(folder) in f"{line}{cwd}"}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            line = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ")
            if line and str(folder) in line + os.readlink(f"/proc/{pid}/cwd"):
                found[int(pid)] = line
        except OSError:
            pass
    return found


class Box:
    def __init__(self, base, as_nobody):
        self.base, self._as_nobody, self._started = base, as_nobody, []
        self.terminals, self.mediation, self.needed = [], [], [*PREFIXES, str(ROOT)]
        self.home, self.state = base / "home", base / "state"
        self.workspace = self.home / "project"
        self.workspace.mkdir(parents=True)
        tools = {os.path.dirname(shutil.which("bwrap") or "/usr/bin/bwrap")} - {"/usr/bin", "/bin"}
        self.env = {"HOME": str(self.home), "PATH": ":".join(["/usr/local/bin", "/usr/bin", "/bin", *tools])}
        if sys.platform == "darwin":  # Its /usr/bin/git only looks for this one, and fails in a sandbox.
            self.env["PATH"] = f"/opt/homebrew/bin:/Library/Developer/CommandLineTools/usr/bin:{self.env['PATH']}"
        (base / "roots.pem").write_bytes(AUTHORITY.certificate)
        self.env["SSL_CERT_FILE"] = str(base / "roots.pem")
        self.policy(PERMIT_ALL + NO_ENV)
        self.config()

    def write(self, name, text="", mode=None):
        path = self.workspace / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        if mode:
            path.chmod(mode)
        return path

    def policy(self, text):
        (self.base / "policy.dw").write_text(text)

    def config(self, rest="", agent="", read=(), **lists):
        """With this Python granted, so that tests can use it inside."""
        lists = "".join(
            f"{name} = {json.dumps(paths)}\n" for name, paths in ({"read": [*PREFIXES, *read]} | lists).items()
        )
        (self.base / "box.toml").write_text(
            f'name = "test"\nbox_dir = "{self.state}"\npolicy = "policy.dw"\n'
            f"[agent]\n{agent}\n[agent.filesystem]\n{lists}{textwrap.dedent(rest)}"
        )
        self.flags = ["--config", str(self.base / "box.toml")]

    def popen(self, command, **options):
        """Any command, as the operator and outside the sandbox."""
        command, cwd = [*map(os.fspath, command)], options.pop("cwd", self.workspace)
        if self._as_nobody:
            subprocess.run(["chown", "-hRf", "--from=0", f"{NOBODY}:{NOBODY}", self.base], check=False)
            needed = ":".join([*self.needed, str(self.base)])
            program = shutil.which(command[0], path=self.env["PATH"])
            command = [PYTHON, "-IS", str(ROOT / "tests/helpers/as_nobody.py"), needed, program, *command[1:]]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        settings = streams | {"text": True, "errors": "replace", "env": self.env | {"PWD": str(cwd)}} | options
        self._started.append(subprocess.Popen(command, cwd=cwd, **settings))
        return self._started[-1]

    def outside(self, *command, status=0, input=None, **options):
        process = self.popen(command, **({} if input is None else {"stdin": subprocess.PIPE}) | options)
        out, err = process.communicate(input, timeout=90 * SLOWNESS)
        assert "enforcer/" not in "".join((err or "").split("Traceback")[1:]).partition("\nenforcer:")[0], err
        assert "could not be handled" not in (err or "")
        assert status is None or process.returncode == status, (out, err)
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def start(self, *command, **options):
        return self.popen([ENFORCER, "run", *self.mediation, *self.flags, "--", *command], **options)

    def run(self, *command, **options):
        return self.outside(ENFORCER, "run", *self.mediation, *self.flags, "--", *command, **options)

    def sh(self, script, **options):
        return self.run("bash", "-c", textwrap.dedent(script), **options)

    def python(self, code, **options):
        return self.run(PYTHON, "-c", textwrap.dedent(code), **options)

    def compile(self, name, source):
        self.write(f"{name}.c", source)
        subprocess.run(["gcc", "-w", "-O1", "-pthread", "-o", name, f"{name}.c"], cwd=self.workspace, check=True)
        return f"./{name}"

    def serve(self, *arguments):
        server = self.popen([ENFORCER, "serve", *self.flags, *arguments])
        while "listening on" not in (line := server.stderr.readline()):
            assert line
        return server

    def rows(self, query):
        with opened([self.state]) as connection:
            connection.execute(CREATE_VIEWS)
            return connection.execute(query).fetchall()

    def denials(self):
        return self.rows("SELECT action, target, rules[1] FROM decisions WHERE verdict = 'deny' ORDER BY seq")

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
        for master in self.terminals:
            os.close(master)
        # A `serve` that a run started ends by itself.
        eventually(lambda: not processes_in(self.base), 60 * SLOWNESS)
