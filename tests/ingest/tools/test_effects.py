"""The requests for a file, a rename and a search's glob."""

import pytest

from ingest.tools import effects
from ingest.tools.call import NotUnderstood
from ingest.tools.effects import on_file, on_move, on_pattern
from ingest.tools.machine import AgentMachine


@pytest.fixture
def machine(tmp_path):
    for name in ("a.py", ".env", "d/k.pem", "d/e/b.py", "node_modules/p/c.py"):
        (tmp_path / "w" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "w" / name).touch()
    for name, target in {"one": "two", "two": "via/k.pem", "via": "d", "loop": "loop", "deep": "d/e"}.items():
        (tmp_path / "w" / name).symlink_to(target)
    return AgentMachine(str(tmp_path), str(tmp_path / "w"), "")


def brief(found):
    """An admitted request is in brackets."""
    texts = [
        f"{effect.input['operation']} {effect.input.get('workspace_path', effect.input['path'])}" for effect in found
    ]
    return ", ".join(f"[{text}]" if effect.is_admitted else text for effect, text in zip(found, texts, strict=True))


def test_each_name_on_the_way_through_links_comes_before_the_real_path(machine):
    found = on_file("read", "one", machine.workspace, machine)
    assert brief(found) == "[read_content one], [read_content two], [read_content via/k.pem], read_content d/k.pem"
    assert [effect.input.get("real_path") for effect in found] == ["~/w/d/k.pem"] * 3 + [None]


@pytest.mark.parametrize(
    ("use", "name", "expected"),
    [
        ("delete", "one", "remove_file one"),
        ("delete", "via/k.pem", "[remove_file via/k.pem], remove_file d/k.pem"),
        ("read", "deep/../a.py", "read_content d/a.py"),
        ("read", "loop", "[read_content loop], read_content loop"),
    ],
)
def test_only_links_that_are_followed_give_other_names(use, name, expected, machine):
    assert brief(on_file(use, name, machine.workspace, machine)) == expected


def test_a_rename_writes_its_destination_and_marks_what_it_replaces(machine):
    found = on_move("a.py", ".env", machine.workspace, machine)
    assert brief(found) == "rename a.py, read_content a.py, [remove_file .env], rename .env, [write_content .env]"
    assert [effect.input.get("replaced") for effect in found] == [None, None, True, None, None]
    assert brief(on_move("one", "x", machine.workspace, machine)).endswith("one, rename x, [symlink x]")


def test_a_rename_of_a_directory_renames_each_entry(machine):
    assert brief(on_move("d/e", "x", machine.workspace, machine)) == (
        "rename d/e, enumerate d/e, rename x, [create_dir x], "
        "[rename d/e/b.py], [read_content d/e/b.py], [rename x/b.py], [write_content x/b.py]"
    )


@pytest.mark.parametrize(
    ("use", "pattern", "expected"),
    [
        ("list", "/outside/**/*.py", "enumerate /outside"),
        ("list", "{d/e,../up}/*", "enumerate d/e, enumerate ~/up"),
        ("list", "/*", "enumerate /"),
        ("list", "..", "enumerate ~"),
        ("read", "*.{pem,env}", "read_content ., [read_content .env], [read_content d/k.pem]"),
        ("read", "**/*.py", "read_content ., [read_content a.py], [read_content d/e/b.py]"),
        ("read", "d/*", "read_content d, [read_content d/k.pem]"),
        ("read", "*/**/b.py", "read_content ., [read_content d/e/b.py]"),
        ("read", "./*", "read_content ., [read_content a.py]"),
        ("read", "!*.py", "read_content ."),
    ],
)
def test_a_glob_is_its_fixed_folder_and_the_files_that_it_reads(use, pattern, expected, machine):
    assert brief(on_pattern(use, pattern, machine.workspace, machine)) == expected


@pytest.mark.parametrize(
    ("pattern", "why"),
    [("*/../../*", "after a wildcard"), ("a" * 1001, "1,000 char"), ("{a,b}" * 7 + "/*", "100 fold")],
)
def test_a_glob_that_cannot_be_followed_is_refused(pattern, why, machine):
    with pytest.raises(NotUnderstood, match=why):
        on_pattern("list", pattern, machine.workspace, machine)


@pytest.mark.parametrize(
    ("raising", "needed"),
    [(lambda *where: on_pattern("read", "*.py", *where), 3), (lambda *where: on_move("d/e", "x", *where), 8)],
)
def test_a_search_or_a_rename_is_refused_just_past_the_limit(raising, needed, machine, monkeypatch):
    monkeypatch.setattr(effects, "MAX_FILE_REQUESTS", needed)
    assert len(raising(machine.workspace, machine)) == needed
    monkeypatch.setattr(effects, "MAX_FILE_REQUESTS", needed - 1)
    with pytest.raises(NotUnderstood, match=f"limit of {needed - 1} requests"):
        raising(machine.workspace, machine)
