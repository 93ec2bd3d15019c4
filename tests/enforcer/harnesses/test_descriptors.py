"""What is said of the harnesses outside their descriptors agrees with them, and `init` writes their files safely."""

import json
import os
import tomllib

import pytest

from enforcer.cli import hook, init
from enforcer.cli.init.harness import LAUNCHES, SETTINGS, harness_setup, prepare_home
from enforcer.config.variables import SHELL
from enforcer.hooks.installation import INSTALLATIONS
from ingest.errors import StateError
from ingest.harnesses import HARNESSES
from tests.helpers.support import ENFORCER
from traces.formats import FORMATS


def choices(command):
    return [*next(parameter for parameter in command.params if parameter.name == "harness").type.choices]


def test_the_command_offers_the_harnesses_that_have_descriptors():
    assert sorted(choices(init.command)) == sorted(LAUNCHES)
    assert sorted(choices(hook.install)) == sorted(choices(hook.uninstall)) == sorted(INSTALLATIONS)


def test_what_a_descriptor_names_exists():
    assert {harness.transcript for harness in HARNESSES.values()} - {None} <= FORMATS.keys()
    assert LAUNCHES["claude-code"].setup("/home", True).env["CLAUDE_CODE_SHELL"] == SHELL


def test_the_default_rules_protect_every_harnesss_settings(box):
    box.flags = []
    box.outside(ENFORCER, "init")
    names = [f"{n}/{name.replace('*', 'a/settings.json')}" for n, name in enumerate((*SETTINGS, "ordinary.json"))]
    script = "".join(f"mkdir -p $(dirname {name}) && echo > {name} && echo {name}\n" for name in names)
    assert box.sh(script).stdout.split() == names[-1:]


def prepare(name, home, is_brokered=False):
    prepare_home(harness_setup(name, "/home/a", "/home/a/w", str(home), is_brokered), str(home), is_brokered)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("plant", [os.symlink, os.link, lambda _, path: os.mkfifo(path)])
@pytest.mark.parametrize("name", ["claude-code", "codex", "pi", "opencode"])
def test_what_an_agent_left_in_its_home_is_neither_followed_nor_read(tmp_path, name, plant):
    (home := tmp_path / "home").mkdir()
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text('{"private": 1}')
    prepare(name, home)
    clean = contents(home)
    for path in clean:
        (home / path).unlink()
        plant(outside / "file", home / path)
    prepare(name, home)
    assert clean and (contents(home) == clean or plant is os.link)  # A hard link's content is the agent's already.
    for number, folder in enumerate([*home.iterdir()]):
        folder.rename(tmp_path / f"old{number}")
        folder.symlink_to(outside)
    prepare(name, home)
    assert contents(home) == clean
    assert [path.read_text() for path in outside.iterdir()] == ['{"private": 1}']


def test_init_again_keeps_other_settings_and_leaves_nothing_of_the_other_mediation(tmp_path):
    theirs = {"model": "m", "hooks": {"PostToolBatch": [{"hooks": [{"type": "command", "command": "true"}]}]}}
    (settings := tmp_path / ".claude/settings.json").parent.mkdir()
    settings.write_text(json.dumps(theirs))
    prepare("claude-code", tmp_path), prepare("claude-code", tmp_path)
    assert len(json.loads(settings.read_text())["hooks"]["PostToolBatch"]) == 2
    prepare("claude-code", tmp_path, is_brokered=True)
    assert json.loads(settings.read_text()) == theirs
    for garbage in ("{", "[]", '{"hooks": 1}', "[" * 100_000):
        settings.write_text(garbage)
        prepare("claude-code", tmp_path)
        assert len(json.loads(settings.read_text())["hooks"]["PostToolBatch"]) == 1
    settings.unlink(), settings.mkdir()
    with pytest.raises(StateError, match=r"cannot write .*settings\.json"):
        prepare("claude-code", tmp_path)


def test_of_two_credentials_for_one_host_only_the_first_is_bound(monkeypatch):
    for variable in ("ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"):
        monkeypatch.setenv(variable, "made-up")
    tables = tomllib.loads(harness_setup("claude-code", "/home/a", "/home/a/w", "/home/a/h", False).egress)["egress"]
    assert [table["secret"]["ref"] for table in tables.values()] == ["env://ANTHROPIC_API_KEY"]
