"""Input past a limit is refused by name. The benchmark `parsing` shows how the cost grows below the limits."""

import glob
import gzip
import json
import re
from functools import reduce

import pytest

from ingest import text
from ingest.errors import InputError
from ingest.schema import LONG, STRING
from ingest.secrets import MASK, Scrubber
from ingest.tools.call import NotUnderstood, ToolCall
from ingest.tools.grammar import MAX_LINE_BYTES
from ingest.tools.machine import AgentMachine
from ingest.tools.table import effects
from ingest.tools.typed import declaration
from tests.helpers.samples import SAMPLES, each, read_as
from tests.helpers.support import SCHEMA, compiled, decisions, events_of, line, program_of

BIG = "type T = {" + each("a#: Long", 2000, ",") + "};"
POLICIES = {
    "5,000 nodes": ["permit() when temporal { Read{" + "input.size: 1," * 2500 + "input.size: 1} };"],
    "100 others": ["", each("entity E% in [E#];", 101) + "entity E0;"],
    "100 others, directly or not": ["", each("action g% in g#;", 101) + "action g0;"],
    "1,000,000 attributes": ["", BIG + f"entity {each('E#', 501, ',')} = T;"],
    "256 fields": ["", SCHEMA, "decision event <A>::r {" + each("f#: Long", 257, ",") + "}"],
    "64 kinds": ["", SCHEMA, each("decision event <A>::k# {}\n", 65)],
}
CONFIG = 'name = "a"\nbox_dir = "/a"\n'
FILES = {
    "64 parts": ("box.toml", "\"a\".'b'." * 32 + "c = 1"),
    "128 levels": ("box.toml", f"a = {'[' * 128}{']' * 128}"),
    "nested too deeply": ("policy.test.toml", "a = " + "[" * 5000),
    "not TOML.*digits": ("policy.test.toml", "a = " + "9" * 5000),
    "65,536 characters": ("policy.test.toml", SAMPLES["policy.test.toml"].replace("ls -l", "a" * 65_537)),
    "1,000 destinations": ("box.toml", CONFIG + each('[mcp.s#]\ntype = "http"\ndestinations = ["h#.invalid"]\n', 1001)),
}
LINES = {
    # What the refusal says: a line of some size, a size within the limit, and one past it.
    "262,144 bytes": (lambda n: "echo " + "a" * (n - 5), 262_144, 262_145),
    "300,000 syntax nodes": (lambda n: "cat <<E\n" + "$a\n" * n + "E", 1000, 80_000),
    "102,400,000 bytes": (lambda n: "cat <<E\n" + "x $a " * n + "\nE", 500, 50_000),
    "1,000 `|`": (lambda n: "a '|'; " + "a=b|" * n + "a", 1000, 1001),
    "1,000 here-documents": (lambda n: "a <<'E'\nE\n" * n, 1000, 1001),
    "63 characters": (lambda n: f"a <<{'E' * n}\n$a\n{'E' * n}", 63, 64),
    "chained over the limit of 256": (lambda n: "a && " * n + "a", 250, 257),
    "nested over the limit of 256": (lambda n: "find . " + "! " * n + "-delete", 256, 5000),
    "8 levels": (lambda n: "eval " * n + "a", 8, 9),
    "1,000 requests for commands": (lambda n: "a;" * n, 1000, 1001),
    "10,000 requests on files": (lambda n: "cat " + "/l " * n, 10_000, 10_001),
    "10,000 words": (lambda n: f"echo {{1..{n}}}", 10_000, 10_001),
    "4,194,304 characters": (lambda n: f'v={"a" * 4000}; echo "{"$v" * n}"', 340, 350),
    "500,000 steps": (lambda n: each("v#=a;", n), 3000, 5000),
    "200,000 names": (lambda n: "echo " + "*/../" * n + "z", 10, 40),
    "500,000 names": (lambda n: f"for i in {{1..{n}}}; do rg -g '{'?' * 997}' a; done", 400, 510),
    "256 parts": (lambda n: "cat " + "/a" * n, 256, 257),
    "A path is over": (lambda n: "cat " + f"/{'a' * 99}" * n, 10, 41),
    "1,000 letters": (lambda n: "cat -" + "n" * n, 1000, 1001),
}
GROWING_LINES = {
    "patterns search": "cat a" + "[a" * 1000,
    "chained over": "[ " + "a -o " * 3000 + "a ]",
    "Once expanded": "env " * 900 + "a" * 100_000,
    "the call's text": "a " + "{a,b}" * 8 + "c" * 100_000,
    "cannot be parsed": "export b=(1 " + "2);" * 80_000,
}
LONG_LINES = {
    "one word": ("echo ", "a", ""),
    "prose": ("echo ", "several ordinary words ", ""),
    "a message with a table": ('git commit -m "', '| a \\"cell\\" | another |\n', '"'),
    "a message in a here-document": ("git commit -m \"$(cat <<'E'\n", "| `a` $b |\n", 'E\n)"'),
    "a here-document with variables": ("cat > f <<END\n", "a line of the file, with $a | ${b} in it\n", "END"),
    "a script": ("python3 -c '", 'x = {"a": b[1] | 2 << 3}\n', "'"),
    "a value for jq": ("jq -n --arg a '", "b/c ", "' ."),
}
HIDING_LINES = {
    "many names": "cat *",
    "many words from braces": "cat {" + each("f#", 1500, ",") + ",key.pem}",
    "many braces": "cat key.pe{m," + "{a,b}," * 1001 + "c}",
    "a range": "cat key.pe{a..z}",
    "a long value": f'v="{"f1 " * 2000} key.pem"; cat $v',
    "a long loop": "for f in f1?? key.pem; do cat $f; done",
}


@pytest.mark.parametrize("limit", POLICIES)
def test_a_policy_or_a_schema_past_a_limit_does_not_load(limit):
    result = compiled(*POLICIES[limit])
    assert result.program is None
    assert limit in result.errors[0].message


def test_only_a_hundred_errors_are_reported_and_a_policy_with_more_findings_still_replays():
    broken, doubtful = compiled("permit(;\n" * 5000), compiled('permit(action == Action::"a");' * 150)
    for result in (broken, doubtful):
        assert (len(result.errors), result.errors[-1].message) == (101, "further errors are not reported")
    assert broken.program is None
    assert len(doubtful.program.rules) == 150


def test_an_error_is_still_found_after_a_hundred_warnings():
    result = compiled("permit() when { false };" * 150 + "permit() when { 1 };")
    assert (len(result.diagnostics), len(result.errors)) == (102, 1)


@pytest.mark.parametrize("limit", FILES)
def test_a_toml_file_past_a_limit_is_refused(limit, write):
    name, content = FILES[limit]
    with pytest.raises(InputError, match=limit):
        read_as(name, write(name, content))


def test_dots_in_strings_and_comments_are_not_parts_of_a_key(write):
    dots = "a." * 100
    values = f'A = "\\"{dots}"\nB = \'{dots}\' # {dots}\nC = """"\n{dots}""""\n' + f"D = '''\n{dots}'''"
    assert len(read_as("box.toml", write("box.toml", f"{CONFIG}[agent.env]\n{values}")).agent.env) == 4


@pytest.mark.parametrize(
    ("name", "filler"), [("policy.dw", b" "), ("dogwood.log", b" "), ("dogwood.log", b"\n"), ("claude.jsonl", b"a")]
)
def test_a_gzip_bomb_is_refused_long_before_its_end(name, filler, write):
    bomb = gzip.compress(SAMPLES[name].encode()) + gzip.compress(filler * (1 << 20)) * 100 + b"never reached"
    with pytest.raises(InputError, match=r"limit of 16,777,216|300 times its size"):
        read_as(name, write(name, bomb))


def test_lines_keep_their_numbers_across_blank_ones_and_blocks(write, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_CHARS", 4)
    file = write("a", "a\n" + "\n" * 20 + " b c \n\t\n\ufeff\n\ufeffd\ne")
    assert [*text.read_lines(file, "a")] == [(1, "a"), (22, "b c"), (25, "d"), (26, "e")]


def test_a_transcript_goes_on_after_what_is_past_a_limit_and_says_so(write, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_CHARS", 3000)
    monkeypatch.setattr(text, "_BLOCK_CHARS", 100)
    call, result = map(json.dumps, json.loads(SAMPLES["messages.json"]))
    odd = [f'{{"a": "{"a" * 9000}"}}', f'{{"a": {"[" * 128}{"]" * 128}}}']
    _, events, _, notes = read_as("messages.json", write("a", "[\n" + ",\n".join([call, *odd, result]) + "\n]"))
    assert [event.kind for event in events] == ["request", "request", "response", "response"]
    assert "skipped: over" in notes[0] and "line 3" in notes[0]
    assert "128 levels (line 4)" in notes[1]


@pytest.mark.parametrize("number", ["1e999999", "1e900000", "[1]"])
def test_an_absurd_timestamp_is_invented_anew(number, write):
    content = SAMPLES["claude.jsonl"].replace('"timestamp": ', f'"timestamp": {number}, "was": ')
    assert "2 timestamp(s) invented" in read_as("claude.jsonl", write("a", content))[-1][0]


def test_the_type_of_a_tool_stays_small_however_its_schema_repeats_itself():
    fields = {f"p{at}": {"$ref": "#/d"} for at in range(600)}
    found = declaration({"d": {"properties": {"a" * 100_000: {"type": "integer"}}}, "properties": fields})
    types = [*found.context.attributes["input"].attributes.values()]
    assert (len(types), types[-1]) == (600, STRING)
    assert 1 < sum(part != STRING for part in types) < 20


@pytest.mark.parametrize("depth", [200, 950, 20_000])
def test_a_tool_keeps_its_other_fields_however_deep_one_is(depth):
    deep = reduce(lambda inner, _: {"items": inner}, range(depth), {})
    found = declaration({"properties": {"a": {"type": "integer"}, "b": deep}})
    assert found.context.attributes["input"].attributes["a"] == LONG


@pytest.fixture
def machine(tmp_path):
    for name in ("a/b/c.py", "a/.d/e.py", "a/f.py", "g h/[i].py", ".j/k", "l"):
        (tmp_path / "w" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "w" / name).touch()
    (tmp_path / "w/m").symlink_to("nowhere")
    return AgentMachine(str(tmp_path), str(tmp_path / "w"), "/usr/bin")


def raised(line, machine):
    return effects(ToolCall("Bash", {"command": line}, harness="codex", cwd=machine.workspace), machine)


@pytest.mark.parametrize("limit", LINES)
def test_a_shell_line_is_followed_within_a_limit_and_refused_past_it(limit, machine):
    make, within, past = LINES[limit]
    assert isinstance(raised(make(within), machine), list)
    refusal = raised(make(past), machine)
    assert isinstance(refusal, NotUnderstood)
    assert limit in str(refusal)
    assert re.search(r"over the limit of \d.*\. [A-Z]", str(refusal)), "It gives the number, then what to do."


@pytest.mark.parametrize("why", GROWING_LINES)
def test_a_shell_line_whose_cost_would_outgrow_its_size_is_refused(why, machine):
    found = raised(GROWING_LINES[why], machine)
    assert isinstance(found, NotUnderstood)
    assert why in str(found)


@pytest.mark.parametrize("kind", LONG_LINES)
def test_an_ordinary_line_of_the_greatest_size_is_followed_to_its_end(kind, machine):
    start, filler, end = LONG_LINES[kind]
    end += "\ncat l"
    line = start + filler * ((MAX_LINE_BYTES - len(start + end)) // len(filler)) + end
    assert raised(line, machine)[-1].input["workspace_path"] == "l"


@pytest.mark.parametrize("kind", HIDING_LINES)
def test_no_amount_of_other_names_hides_a_file(kind, machine, write):
    for name in ("key.pem", *(f"f{at}" for at in range(1001))):
        write(f"w/{name}", "")
    assert "key.pem" in [effect.input.get("workspace_path") for effect in raised(HIDING_LINES[kind], machine)]


def test_pipelines_are_still_followed_beside_many_quoted_bars(machine):
    bars = "'" + "|" * 1001 + "'"
    assert [effect.input["program"] for effect in raised(f'a {bars} | b; c x "$(d | e)"', machine)] == [*"abdec"]


def test_a_pattern_matches_the_files_that_glob_finds(machine):
    patterns = "* */ */* .* .*/* */.*/*.py */b/c.py */../l ?/[!a-e]* */[[]i].py z/* l/* **/*.py ./a/*/ */z [m]"
    for pattern in (*patterns.split(), f"{glob.escape(machine.workspace)}/*/b"):
        found = machine.matches(pattern, machine.workspace, lambda _: None)
        assert found == sorted(glob.glob(pattern, root_dir=machine.workspace)), pattern


def test_a_long_value_after_the_name_of_a_secret_is_masked_whatever_follows():
    assert Scrubber()("token=" * 100_000 + "(") == f"token={MASK}("
    assert Scrubber()("token=fetch_token(a)") == "token=fetch_token(a)"


def test_indexed_rules_tell_patterns_apart_that_differ_only_late(engine):
    rules = each(f'permit() when {{ context.input.path like "*{"a" * 500}#*" }};', 5)
    events = events_of(line(1, "Read", f'path: "{"a" * 5000}{end}", size: 1') for end in "3b")
    assert decisions(program_of(rules), events, engine) == [("allow", (3,), ()), ("deny", (), ())]
