"""The start of `enforcer run`, against sandbox-runtime's."""

import os
import subprocess

from ingest.log.state import take_lock
from tests.benchmarks.measure import Result, in_turn, seconds
from tests.benchmarks.sandboxed import project
from tests.helpers.support import ROOT, Server

SRT = ROOT / ".venv/srt/node_modules/.bin/srt"


def start(folder):
    run, workspace, state = project(folder, "start")

    def timed(*command):
        return lambda: seconds(lambda: subprocess.run(command, cwd=workspace, capture_output=True, check=True))

    def alone():
        try:
            return timed(*run, "true")()
        finally:
            os.close(take_lock(state, lambda: True))  # Its `serve` has ended.

    ours, peer = in_turn(10, alone, timed(SRT, "true"))
    yield Result("`run -- true` against `srt true`", ours * 1e3, peer * 1e3, "ms", at_most=0.75)
    server = Server(state.with_name("policy.dw"), state).ready()
    try:
        ours, peer = in_turn(10, timed(*run, "true"), timed(SRT, "true"))
    finally:
        server.stop()
    yield Result("The same with `serve` up", ours * 1e3, peer * 1e3, "ms", at_most=0.4)
