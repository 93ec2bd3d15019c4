"""Whatever a parser is given, it reads it or refuses it cleanly. `make fuzz` runs more cases, and other ones."""

import re
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from enforcer.base.types import PolicyError
from enforcer.hooks import installation, payloads
from ingest.errors import InputError, StateError
from ingest.tools.call import NotUnderstood, ToolCall
from ingest.tools.loose_json import encode
from ingest.tools.machine import AgentMachine
from ingest.tools.table import effects
from tests.helpers.samples import HOOK, POLICY_FILES, SAMPLES, SETTINGS, read_as
from tests.helpers.seeds import ROUNDS, SEED

STRING = r'"(?:[^"\\\n]|\\.)*"'
TOKEN = re.compile(rf"{STRING}|[\w$?.-]+|\s+|::|&&|\|\||.", re.DOTALL)
VALUE = re.compile(rf"[:=\[,] *({STRING}(?!:)|[0-9.]+|true|\[[^][]*\]|{{[^{{}}]*}})")
DEPTHS = (60, 120, 300, 480, 900, 5000)
ODD_VALUES = [
    *(
        "null",
        "true",
        "0",
        "-1",
        "1.12345",
        "1e400",
        "1e999999",
        "-1e-999999",
        "NaN",
        "nan",
        "inf",
        "9" * 19,
        "9" * 5000,
    ),
    *("[]", "{}", "[[]]", "[null]", "[{}]", '[1, "a"]', '{"a": null}', "2026-01-31", "09:00:00"),
    *('""', '" "', '"\\u0000"', '"\\ud800"', '"\\u{0}"', '"²"', '"*"', '"/"', '"~a"', '"a:b"', '"::"', '"{"', '"\'"'),
    *('"0001-01-01T00:00:00+23:00"', '"9999-12-31T23:59:59Z"', '"999999999d"', f'"{"9" * 5000}"', f'"{"a" * 5000}"'),
    *('"mcp__a__b"', '"fs:read"', '"shell:exec"', '"net:connect"', '"data:resolve"', '"Box::Action::\\"a\\""'),
    *("[" * depth + "]" * depth for depth in DEPTHS),
    *('{"token": ' * depth + '"abcdefgh"' + "}" * depth for depth in DEPTHS),
]
ODD_TOKENS = [*"\0\ufeff\udcff\u2028\\\"'(){}[]<>!-*.,;:@\n", "__cedar", "Action", "in", "if", "true", "_", "0s", "Set"]
LINES = [
    'cd . && X=1 env -u A pytest -q "$HOME"/a{b,c} 2>&1 | tee ~/log; for f in a *.py; do cat "$f" > "$f".x; done',
    "curl -d @a -X PUT http://a.invalid:80/b/../c && cat >a <<-E\n\tx $(ls) ${a:-b}\nE\nsh -c 'rm -r \"a\"' &",
    "if [ -f a ]; then f() { cp a b/; }; elif ((1 + 2)); then ! xargs -I{} mv {} c; fi; case $a in b) eval ls;; esac",
    "export a=$'\\x41' b=(1 2); find . -exec sed -i s/a/b/ {} + <(ls) <<<a >/dev/tcp/a.invalid/80 || exit 1 # é",
]

_number = st.integers(0, 9999)
edits = st.lists(st.tuples(st.integers(0, 9), _number, _number), min_size=1, max_size=3)


def edited(text, edits):
    """Most edits keep the file well-formed, so that they reach what lies behind its syntax."""
    for how, at, other in edits:
        tokens, values = TOKEN.findall(text) or [""], [*VALUE.finditer(text)]
        if how < 4 and values:
            start, end = values[at % len(values)].span(1)
            value = ODD_VALUES[other % len(ODD_VALUES)] if how else values[other % len(values)][1]
            text = text[:start] + value + text[end:]
            continue
        at, span = at % len(tokens), 1 + other % 7
        alike = [token for token in tokens if token[:1].isalpha() == tokens[at][:1].isalpha() and token.strip()] or [""]
        if how == 9:
            tokens[at : at + span] *= (0, 2, *DEPTHS[:3])[other % 5]
        elif how == 8:
            tokens[at : at + other % 2] = [ODD_TOKENS[other // 2 % len(ODD_TOKENS)]]
        else:
            tokens[at] = alike[other % len(alike)]
        text = "".join(tokens)
    return text.encode(errors="surrogateescape")


def fuzz(count, check):
    options = {"database": None, "deadline": None, "suppress_health_check": [*HealthCheck]}
    seed(SEED)(settings(max_examples=count * ROUNDS, **options)(given(edits)(check)))()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_file_is_read_or_refused_by_name(name, write):
    def check(edits):
        try:
            read_as(name, write(name, edited(SAMPLES[name], edits)))
        except (InputError, StateError, PolicyError) as error:
            assert name in str(error) or name in (*POLICY_FILES, "policy.test.toml")

    fuzz(20, check)


@pytest.mark.parametrize("line", LINES, ids=range(len(LINES)))
def test_a_damaged_shell_line_raises_requests_or_is_refused(line, tmp_path):
    def mapped(text):
        call = ToolCall("Bash", {"command": text}, harness="codex", cwd=str(tmp_path))
        return effects(call, AgentMachine(str(tmp_path), str(tmp_path), "/usr/bin"))

    def check(edits):
        found = mapped(edited(line, edits).decode(errors="replace"))
        assert isinstance(found, NotUnderstood) or (found and encode(found))

    assert len(mapped(line)) > 3
    fuzz(80, check)


def test_a_damaged_payload_of_a_hook_is_read_or_refused(tmp_path):
    def check(edits):
        with suppress(InputError):
            hook = payloads.read(b"hook claude-code\0/w\0/bin\0" + edited(HOOK, edits), lambda data: data)
            assert effects(hook.call, AgentMachine(str(tmp_path), None, "/usr/bin"))

    fuzz(100, check)


def test_damaged_settings_of_a_harness_gain_the_hook_or_stay_as_they_are(write):
    def check(edits):
        path = write("settings.json", before := edited(SETTINGS, edits))
        try:
            installation._edit("claude-code", path, "our-hook")
        except InputError:
            assert path.read_bytes() == before
        else:
            assert path.read_text().count('"our-hook"') == 4

    fuzz(60, check)
