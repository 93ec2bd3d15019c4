import decimal
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from enforcer import Client, EnforcerError, Engine, OutcomeError, PolicyError, connect, query
from tests.helpers.serving import BUDGET, TAINT, replayed_and_recorded
from tests.helpers.support import SCHEMA, post, read, run, spelt_out

ANN = {"principal": 'User::"ann"'}


def test_a_budget_lapses_with_the_given_time(engine):
    decider = Engine(BUDGET, engine=engine)
    assert [bool(decider.decide("http:request", post(), time=at)) for at in (0.9, 1, 2, 600.9, 601)] == [True] * 3 + [
        False,
        True,
    ]
    with pytest.raises(ValueError, match="cannot go back"):
        decider.decide("http:request", post(), time=600)


def test_threads_cannot_overspend(engine):
    decider = Engine(BUDGET, engine=engine)
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: decider.decide("http:request", post()).allowed, range(100))) == 3


def test_engines_do_not_share_history(engine):
    first, second = Engine(TAINT, engine=engine), Engine(TAINT, engine=engine)
    first.outcome(first.decide("fs:read", read("~/customers/a")).request_id)
    assert (first.decide("http:request", post()).verdict, second.decide("http:request", post()).verdict) == (
        "deny",
        "allow",
    )


def test_an_error_is_not_a_response_and_an_outcome_comes_once():
    decider = Engine(TAINT)
    request = decider.decide("fs:read", read("~/customers/a")).request_id
    decider.outcome(request, error="no such file")
    assert decider.decide("http:request", post())
    with pytest.raises(OutcomeError) as refusal:
        decider.outcome(request)
    assert refusal.value.status == 409


def test_changing_an_input_afterwards_does_not_change_history():
    decider, inputs = Engine(TAINT), read("~/customers/a")
    request = decider.decide("fs:read", inputs).request_id
    inputs["path"] = "/harmless"
    decider.outcome(request)
    assert not decider.decide("http:request", post())


def test_history_spans_sessions_unless_a_pattern_says_otherwise():
    for policy, elsewhere in ((TAINT, "deny"), (TAINT.replace('/*"}', '/*", sessionId: context.sessionId}'), "allow")):
        decider = Engine(policy)
        decider.outcome(decider.decide("fs:read", read("~/customers/a"), session="a").request_id)
        assert [decider.decide("http:request", post(), session=name).verdict for name in "ab"] == ["deny", elsewhere]


def test_a_policy_with_errors_raises_all_of_them():
    with pytest.raises(PolicyError) as refusal:
        Engine("permit (x);\nforbid (y);")
    assert [error.split("\n")[1] for error in refusal.value.errors] == [" --> <policy>:1:9", " --> <policy>:2:9"]


def test_a_denial_is_in_boxs_words():
    decider = Engine('@id("a") @description("Why?") forbid(); @id(" ") forbid(); @description("Stop!") forbid();')
    reason = decider.decide("mcp:call", {"server": "s\n\u202e", "method": "m", "tool": "t"}).reason
    tail = "[policy: a]: Why?; [policy: policy_1]; [policy: policy_2]: Stop!"
    assert reason == f"policy denied this operation on 's\\n\\u{{202e}}/t' {tail}"
    assert f"'{'é' * 510}...' [policy: a]" in decider.decide("fs:read", read("é" * 5000)).reason


@pytest.mark.parametrize(
    "arguments",
    [
        (None, {}),
        ("fs:read", "text"),
        ("fs:read", {1: 2}),
        ("fs:read", read(b"/a")),
        ("fs:read", read(object())),
        ("fs:read", None),
    ],
)
def test_any_python_value_that_does_not_fit_is_denied(arguments):
    assert "not valid" in Engine("permit();").decide(*arguments).reason


def test_plain_json_is_typed_by_the_schema():
    policy = """permit (principal is User in Team::"t", action, resource)
        when { context.input has cost && context.input.cost == decimal("1.5") }
        when { context.input has tier && context.input.tier == Tier::"low" }
        when { context.input has at && context.input.at == datetime("2026-01-31") }
        when { context.input has labels && context.input.labels == ["a", "b"] }
        when { principal.hasTag("k") && principal has boss && principal.boss == User::"bob" };"""
    decider = Engine(policy, policy_schema=SCHEMA)
    entities = [
        {"uid": 'User::"ann"', "attrs": {"dept": "x", "boss": "bob"}, "parents": ['Team::"t"'], "tags": {"k": "v"}}
    ]
    inputs = {
        "path": "a",
        "size": 1,
        "note": None,
        "tier": "low",
        "at": "2026-01-31T01:00:00+0100",
        "labels": ["b", "a", "b"],
    }
    costs = [1.5, "1.50", decimal.Decimal("1.5"), 1, 1.50001]
    decisions = [decider.decide("Read", inputs | {"cost": cost}, entities=entities, **ANN) for cost in costs]
    assert [decision.allowed for decision in decisions] == [True, True, True, False, False]
    assert "default-deny" in decisions[3].reason and "one to four more digits" in decisions[4].reason
    assert "`principal` (User or Bot) is required" in decider.decide("Read", inputs).reason


def test_a_short_action_must_be_unambiguous():
    one = "namespace {} {{ entity E; action go appliesTo {{ principal: E, resource: E }}; }}"
    decider = Engine("permit();", policy_schema=one.format("A") + one.format("B"))
    assert 'write A::Action::"go" or B::Action::"go"' in decider.decide("go").reason
    assert decider.decide('B::Action::"go"')


def test_a_custom_event_schema_is_filled_from_the_request():
    events = """decision event <A>::attempt { m: { ...inputs(A) }, pin who: principalType(A) = principal }
        event <A>::done { m: { ...inputs(A), ...outputs(A) }, pin who: principalType(A) = principal }"""
    policy = "permit(); forbid() when temporal { previous within 1h Test::done{m.input.size: 1, m.output.ok: false} };"
    decider, inputs = Engine(spelt_out(policy), policy_schema=SCHEMA, event_schema=events), {"path": "a", "size": 1}
    decider.outcome(decider.decide("Test", inputs, **ANN).request_id, {"ok": False})
    assert decider.decide("Push", inputs, principal='Bot::"b"')
    assert not decider.decide("Push", inputs, **ANN)


STRING = {"paramType": "string"}
SCORE = {"paramType": "record", "fields": {"score": {"paramType": "decimal"}}, "required": ["score"]}
SCAN = """permit(); @id("risky") forbid (action == Box::Action::"fs:read")
when { Scan::Words(context.input.path, ["key", "pem"]).worst().score.greaterThan(decimal("1.0")) };"""


def declarations(scan, worst):
    provider = {
        "argumentTypes": [STRING, {"paramType": "set"}],
        "outputType": {"paramType": "set"},
        "implementation": scan,
    }
    provider["availableMethods"] = {"worst": {"outputType": SCORE, "implementation": worst}}
    return json.dumps({"availableProviders": {"Scan::Words": provider}})


def test_providers_beside_their_declarations_run_live_and_are_not_needed_to_replay(serve, write):
    code = write(
        "scan.py",
        "words = lambda text, among: [w for w in among if w in text]\nworst = lambda found: {'score': len(found)}",
    )
    providers = write(
        "p.json", declarations(*({"kind": "python", "callable": f"scan:{name}"} for name in ("words", "worst")))
    )
    server = serve(SCAN, "--providers", providers)
    assert [server.client().decide("fs:read", read(path)).verdict for path in ("/key", "/key.pem")] == ["allow", "deny"]
    code.unlink()
    replayed, recorded = replayed_and_recorded(server.state)
    assert replayed == recorded
    said = run(
        "serve", "--policy", server.policy, "--providers", providers, "--state", code.with_name("new"), status=2
    ).stderr
    assert "cannot load `scan:words`" in said


@pytest.mark.parametrize(
    ("worst", "words"),
    [
        (lambda _: 1 / 0, "ZeroDivisionError"),
        (lambda _: {"score": "high"}, "`result.score` should be decimal"),
        (lambda _: None, "not null"),
    ],
)
def test_a_provider_that_fails_denies(worst, words, engine):
    implementations = {"Scan::Words": lambda *_: [], "Scan::Words.worst": worst}
    decider = Engine(SCAN, providers=declarations(None, None), implementations=implementations, engine=engine)
    assert words in decider.decide("fs:read", read("/a")).reason
    assert decider.decide("http:request", post())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (declarations({"kind": "rhai", "script": "fn evaluate() {}"}, None), "`Scan::Words` is a Rhai script"),
        (declarations(None, None), "has no implementation"),
        (declarations({"kind": "python", "callable": "scan"}, None), "module:function"),
        ('{"availableProviders": {"Scan::Words": {}}}', "missing required field `outputType`"),
        ('{\n"availableProviders": ,}', "<providers>:2:23"),
    ],
)
def test_a_provider_that_cannot_run_is_refused_at_load(text, words):
    with pytest.raises(PolicyError) as refusal:
        Engine(SCAN, providers=text)
    assert words in str(refusal.value)


def test_regex_matching_is_built_in_and_does_not_backtrack(engine):
    policy = r"""permit (action == Box::Action::"fs:read") when { !Regex::Matches("^(a+)+$", context.input.path)
        && Regex::Find("\\d+", context.input.path) == "12" && Regex::Count("\\d", context.input.path) == 3 };"""
    decider = Engine(policy, engine=engine)
    assert [decider.decide("fs:read", read("a" * 9999 + end)).allowed for end in ("é12-3", "12", "")] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: Engine("", engine="other"),
        lambda: Engine("").decide("fs:read", time=-1e12),
        lambda: Engine("").decide("fs:read", time=float("nan")),
        lambda: Engine("").outcome("1", time=float("inf")),
        lambda: Client(url="ftp://127.0.0.1"),
        lambda: Client(url="http://[::1"),
    ],
)
def test_a_bad_argument_is_an_enforcer_error_and_a_value_error(misuse):
    with pytest.raises(EnforcerError) as raised:
        misuse()
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize("opening", [Engine, connect, lambda place: query("SELECT 1", place)])
@pytest.mark.parametrize("name", ["absent", "loop", "x" * 300, "a\0b"], ids=["absent", "loop", "long", "nul"])
def test_a_path_that_cannot_be_opened_is_an_enforcer_error(tmp_path, opening, name):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(EnforcerError):
        opening(tmp_path / name)
