import pytest

from ingest.event import CAUSES, POLICY_CAUSES
from rules.combining import combine
from rules.interpret import Failure
from tests.helpers.support import compiled

ANY = "(principal, action, resource);"
POLICY = f"""permit{ANY} forbid{ANY} @id("ask") @ask forbid{ANY} @observe forbid{ANY}"""
PERMIT, FORBID, ASK, OBSERVE = range(4)


@pytest.mark.parametrize(
    ("results", "options", "expected"),
    [
        ((), {}, ("deny", "no_match", ())),
        ((), {"admitted": True}, ("allow", "admitted", ())),
        ((PERMIT,), {}, ("allow", "permitted", (PERMIT,))),
        ((PERMIT, FORBID), {"admitted": True}, ("deny", "forbidden", (FORBID,))),
        ((PERMIT, Failure(FORBID, "overflow")), {}, ("deny", "internal_fault", (FORBID,))),
        ((PERMIT, Failure(FORBID, "overflow")), {"skip_errors": True}, ("allow", "permitted", (PERMIT,))),
        ((PERMIT, ASK), {}, ("deny", "held", (ASK,))),
        ((ASK,), {}, ("deny", "no_match", ())),
        ((PERMIT, ASK), {"approved_rules": {"ask"}}, ("allow", "permitted", (PERMIT,))),
        ((PERMIT, FORBID, ASK), {"approved_rules": {"ask"}}, ("deny", "forbidden", (FORBID,))),
        ((PERMIT, OBSERVE), {}, ("allow", "observed", (OBSERVE,))),
    ],
)
def test_the_rules_that_match_give_one_verdict_and_cause(results, options, expected):
    decision = combine(compiled(POLICY, None).program, results, **options)
    assert (decision.verdict, decision.cause, decision.rules) == expected


def test_causes_are_the_strings_that_stored_logs_have():
    by_policy = "permitted admitted forbidden no_match internal_fault held observed imported"
    assert " ".join(POLICY_CAUSES) == by_policy
    assert " ".join(CAUSES) == f"{by_policy} enforcement invalid_request revoked suspended declined expired withdrawn"
