import json
import re

import pytest
from click.testing import CliRunner

from enforcer.cli.group import main
from tests.helpers.support import conformance_cases


def enforcer(verb, case, *more):
    events = ["--event-schema", case / "events.dwschema"] if (case / "events.dwschema").exists() else []
    arguments = [verb, case / "policy.dw", "--policy-schema", case / "schema.cedarschema", *events, *more]
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("trace", conformance_cases("dogwood/*/trace.log"))
def test_replay_gives_the_expected_verdicts(trace, engine):
    result = enforcer("replay", trace.parent, "--trace", trace, "--format", "json", "--engine", engine)
    assert result.exit_code == 0, result.output
    expected = re.findall(r"@(-?\d+) \(time point \d+\): (true|false)", (trace.parent / "expected.out").read_text())
    assert expected
    assert [(v["index"], v["timestamp"], v["verdict"]) for v in json.loads(result.stdout)["verdicts"]] == [
        (index, int(at), "allow" if allowed == "true" else "deny") for index, (at, allowed) in enumerate(expected)
    ]


@pytest.mark.parametrize("trace", conformance_cases("dogwood/*/trace.log"))
def test_a_policy_with_a_trace_is_valid(trace):
    result = enforcer("check", trace.parent, "--portable")
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("marker", conformance_cases("dogwood/*/rejected"))
def test_a_rejected_policy_is_refused(marker):
    result = enforcer("check", marker.parent, "--format", "json")
    assert result.exit_code == 2
    assert {error["file"] for error in json.loads(result.stdout)["errors"]} == {str(marker.parent / "policy.dw")}
