"""A file, however it was saved, gives the clean file's result or a message that names the cause."""

import bz2
import gzip
import json
import lzma
import socket
from functools import cache

import pytest

from enforcer.base.types import PolicyError
from enforcer.hooks import installation
from ingest.errors import InputError
from ingest.times import moment
from tests.helpers.samples import SAMPLES, SECONDS, SETTINGS, TIME, TRACES, WORD, read_as
from tests.helpers.support import replayed, run, sql

HARMLESS = {
    "a byte-order mark, and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR, and none at the end": lambda text: text.rstrip().replace("\n", "\r").encode(),
    "UTF-16 from PowerShell": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "blank lines and spaces": lambda text: ("\n \n" + text.replace("\n", " \t\n\n")).encode(),
    "gzip of UTF-16": lambda text: gzip.compress(("\ufeff" + text).encode("utf-16-be")),
    "gzip, appended to": lambda text: gzip.compress(text[:40].encode()) + gzip.compress(text[40:].encode()),
}
HARMFUL = {
    "UTF-16 with no byte-order mark": lambda text: text.encode("utf-16-le"),
    "cut off or damaged.*end-of-stream": lambda text: gzip.compress(text.encode())[:-9],
    "cut off or damaged.*CRC": lambda text: gzip.compress(text.encode())[:-8] + bytes(8),
    "cut off or damaged.*truncated": lambda text: text.encode("utf-16")[:-1],
    "compressed.*unpack": lambda text: lzma.compress(text.encode(), preset=0),
    "compressed.*first": lambda text: bz2.compress(text.encode()),
}
TRANSCRIPTS = [name for name in TRACES if name not in ("dogwood.log", "events.jsonl")]
TIMES = [
    *("2026-01-31T09:00:00+00:00", "2026-01-31 09:00:00", "2026-01-31t09:00z", "2026-01-31T10:00:00.000+0100"),
    *("2026-01-31 04:00:00,000 -05:00", "2026-01-31 09:00:00 UTC", "2026-01-31 10:00:00 +0100 CET", "20260131T090000Z"),
    *("2026/01/31 09:00:00", "Sat, 31 Jan 2026 09:00:00 GMT", "31 Jan 2026 10:00 +0100", f" {TIME} "),
    *(SECONDS, float(SECONDS), str(SECONDS), f"{SECONDS}.000"),
]
NO_TIMES = ["01/02/2026 09:00", "2026-01-31 09:00 CET", "2026-01-31T09.30.15", "2026-02-30", "9" * 5000, "²"]


@pytest.fixture(scope="module")
def reading(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("saved") / f"{WORD} [1]").mkdir()

    @cache
    def reading(name, content=None):
        content = SAMPLES[name] if content is None else content
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_as(name, folder / name)

    return reading


def complaint(reading, name, content):
    """Why the file was refused; or what a transcript's reader noted, that it did not of the clean one."""
    try:
        found = reading(name, content)
    except (InputError, PolicyError) as error:
        assert name in str(error)
        return str(error)
    assert name in TRANSCRIPTS
    return "; ".join(note for note in found[-1] if note not in reading(name)[-1])


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_means_the_same_however_it_was_saved(name, reading):
    assert WORD in str(reading(name)) or name in ("events.dwschema", "macros.dw", "providers.json")
    for how, save in HARMLESS.items():
        assert reading(name, save(SAMPLES[name])) == reading(name), how


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(name, reading):
    for cause, save in HARMFUL.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            reading(name, save(SAMPLES[name]))
    assert "UTF-8" in complaint(reading, name, SAMPLES[name].encode("cp1252", "replace"))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_last_line_that_is_cut_off_is_reported(name, reading):
    said = complaint(reading, name, SAMPLES[name].rstrip()[:-1])
    causes = "ends here", "does not end", "line ends", "not JSON", "not TOML", "truncated", "cut off"
    assert any(cause in said for cause in causes), said


@pytest.mark.parametrize("name", [name for name in TRACES if name != "messages.json"])
def test_traces_that_were_joined_may_each_have_a_byte_order_mark(name, reading):
    joined = "".join(f"\ufeff{line}" if line[0] in "@{" else line for line in SAMPLES[name].splitlines(keepends=True))
    assert reading(name, joined) == reading(name)


@pytest.mark.parametrize("name", ["events.jsonl", "claude.jsonl"])
def test_the_usual_spellings_of_a_time_are_read_and_no_other_is_guessed(name, reading):
    def at(time):
        return SAMPLES[name].replace(f'"{TIME}"', json.dumps(time))

    for time in TIMES:
        assert reading(name, at(time)) == reading(name), time
    for time in NO_TIMES:
        assert "time" in complaint(reading, name, at(time)), time
    for time in (SECONDS * 1000, f"{SECONDS}000000", SECONDS * 10**9):
        if name in TRANSCRIPTS:
            assert reading(name, at(time)) == reading(name)
        else:
            assert "smaller unit" in complaint(reading, name, at(time))


def test_a_time_on_the_command_line_is_read_in_the_same_way():
    assert {moment("--since", str(time), 0) for time in TIMES} == {SECONDS * 10**9}
    assert moment("--since", "20260131", 0) == moment("--since", "2026-01-31", 0) == (SECONDS - 9 * 3600) * 10**9
    for time in (*NO_TIMES, "1701011200000"):
        with pytest.raises(InputError, match="--since should be"):
            moment("--since", time, 0)


def test_a_scenario_may_use_the_times_of_toml(write):
    write(
        "s.cedarschema", "entity U; action a appliesTo {principal: U, resource: U, context: {input: {at: datetime}}};"
    )
    write("p.dw", f'permit() when {{ context.input.at == datetime("{TIME}") }};')
    times = {"allow": [TIME, "2026-01-31 09:00:00", "2026-01-31T10:00:00.0+01:00"], "deny": ["2026-01-31"]}
    steps = (
        f'{{{verdict} = "a", principal = "u", resource = "u", input.at = {at}}}'
        for verdict in times
        for at in times[verdict]
    )
    suite = f'policy_schema = "s.cedarschema"\n[[scenario]]\nname = "a"\nsteps = [{", ".join(steps)}]'
    write("._p.test.toml", b"\0\5\x16\7")  # macOS leaves these beside files that it copies.
    assert "1 scenario(s) passed" in run("test", write("p.test.toml", suite).parent).stdout


def test_events_in_an_array_are_refused_with_what_to_write(reading):
    events = [*map(json.loads, SAMPLES["events.jsonl"].splitlines())]
    for text in (json.dumps(events), json.dumps(events, indent=1), json.dumps(events[0], indent=1)):
        assert "one line of JSON" in complaint(reading, "events.jsonl", text)


def test_damaged_schemas_of_tools_in_a_trace_are_not_passed_over(reading):
    text = SAMPLES["events.jsonl"] + '{"time": 1, "tools": "namespace Tool { action"}'
    assert ":3: `tools` is not a schema" in complaint(reading, "events.jsonl", text)


def test_the_settings_of_a_harness_keep_their_content_however_they_were_saved(write):
    def edited(content):
        installation._edit("claude-code", path := write("settings.json", content), "our-hook")
        return path.read_text(encoding="utf-8")

    assert WORD in (clean := edited(SETTINGS))
    assert {edited(save(SETTINGS)) for save in HARMLESS.values()} == {clean}
    for cause, save in (HARMFUL | {"not JSON": lambda text: text.replace("5", "1e400")}).items():
        with pytest.raises(InputError, match=cause):
            edited(save(SETTINGS))


def test_the_commands_take_such_files_and_name_what_they_cannot_take(tmp_path):
    (folder := tmp_path / f"{WORD} [1]").mkdir()
    for name, text in TRACES.items():
        (folder / f"{WORD} {name}.gz").write_bytes(HARMLESS["gzip of UTF-16"](text))
    (folder / "._a.jsonl").write_bytes(b"\0\5\x16\7")
    state = ["--state", folder / "st ate"]
    assert "skipped" in run("import", *state, folder).stderr
    query = HARMLESS["UTF-16 from PowerShell"](
        f"SELECT count(DISTINCT source) AS n FROM events\nWHERE source LIKE '%{WORD}%'"
    )
    assert json.loads(run("sql", *state, "--format", "json", "-", input=query, text=False).stdout) == [
        {"n": len(TRACES)}
    ]
    assert "is a pipe" in run("import", *state, "/dev/stdin", input=TRACES["events.jsonl"], status=2).stderr
    run("export", *state, "-o", export := folder / "all.parquet")
    assert sql(export, "SELECT count(DISTINCT source) AS n FROM events") == [{"n": len(TRACES)}]
    export.write_bytes(export.read_bytes()[:-9])
    assert "all.parquet is not a Parquet" in run("sql", "--state", export, "FROM events", status=2).stderr


def test_the_standard_input_may_be_a_socket_as_it_is_under_node(write):
    policy, trace = write("p.dw", "permit();"), write("t.jsonl", TRACES["events.jsonl"])
    for file, arguments in ((policy, ["-", "--trace", trace]), (trace, [policy, "--trace", "-"])):
        ours, theirs = socket.socketpair()
        with ours:
            ours.sendall(file.read_bytes())
        with theirs:
            assert replayed(*arguments, stdin=theirs)["verdicts"][0]["verdict"] == "allow"


@pytest.mark.parametrize(("option", "said"), [("--cause=forbiden", "mean `forbidden`"), ("--channel=x*", "are shell")])
def test_the_log_is_not_filtered_by_a_cause_or_a_channel_that_there_cannot_be(option, said, tmp_path):
    assert said in run("log", "--state", tmp_path, option, status=2).stderr
