"""Policies for a real `serve`, and a client of its HTTP API."""

import http.client
import json

import psutil

from tests.helpers.support import run, sql

ALL = '@id("all") permit (principal, action, resource);\n'
BUDGET = (
    ALL
    + """
@id("slack") @description("Three posts in ten minutes")
forbid (principal, action == Box::Action::"http:request", resource)
when { context.input.host == "slack.com" }
when temporal {
  count_within(10m, Box::Action::"http:request"::request{input.host: "slack.com", verdict: "allow"}) >= 3
};
"""
)
TAINT = (
    ALL
    + """
@id("taint") forbid (principal, action == Box::Action::"http:request", resource)
when temporal { formerly within 30d Box::Action::"fs:read"::response{input.path like "*/customers/*"} };
"""
)
HTTP = "--listen", "127.0.0.1:0"


def ask(server, route, body, token=None, method="POST"):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    headers = {"Authorization": f"Bearer {(server.state / 'token').read_text() if token is None else token}"}
    connection.request(method, route, body if isinstance(body, bytes | None) else json.dumps(body), headers)
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def workers_of(pid):
    """The ids of a `serve`'s worker processes."""
    children = (child for child in psutil.Process(pid).children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child.pid for child in children if "enforcer.base.worker" in child.cmdline()]


def replayed_and_recorded(state):
    found = json.loads(run("replay", "--recorded-policy", "--state", state, "--format", "json").stdout)["verdicts"]
    recorded = sql(state, "SELECT verdict, rules FROM decisions ORDER BY seq")
    return [{"verdict": row["verdict"], "rules": row["rules"]} for row in found], recorded
