import json

import pytest

from enforcer import Engine
from tests.helpers.support import CONFORMANCE, conformance_cases


def uid(entity):
    return f'{entity["type"]}::"{entity["id"]}"'


@pytest.mark.parametrize("path", conformance_cases("cedar/tests/*/*.json"))
def test_requests_get_cedars_decisions_and_reasons(path, engine):
    case, folder = json.loads(path.read_text()), CONFORMANCE / "cedar"
    assert case["shouldValidate"]
    decider = Engine(folder / case["policies"], policy_schema=folder / case["schema"], engine=engine)
    entities = json.loads((folder / case["entities"]).read_text())
    for request in case["requests"]:
        scope = {name: uid(request[name]) for name in ("principal", "resource")}
        decision = decider.decide(uid(request["action"]), context=request["context"], entities=entities, **scope)
        assert not request["errors"]
        assert "could not be evaluated" not in decision.reason
        assert decision.verdict == request["decision"], request["description"]
        assert sorted(rule.replace("_", "") for rule in decision.rules) == sorted(request["reason"])
