"""A rule on what happens to a file holds however that is done, in both kinds of mediation."""

import random
import shlex

import pytest

from enforcer import Engine, PolicyError
from ingest import vocabulary
from ingest.inputs import FILE_FACTS
from tests.helpers.box import PERMIT_ALL, PYTHON, SECRET, forbid
from tests.helpers.seeds import seeds
from tests.helpers.support import ENFORCER, run

GUARD = '@id("kept") forbid (principal, action, resource) when { changes("*/kept.lock") };\n'
BUDGET = '@id("few") forbid () when { deletes("*") } when temporal { count_within(10m, deleted("*")) >= 3 };\n'

# Each changes the file F, which is in the folder D. `new` is a file, and `other` a folder like D.
ROUTES = [
    *("echo x > F", "echo x >> F", "truncate -s 0 F", "echo x | tee F", "cp new F", "sed -i s/old/x/ F", "chmod 600 F"),
    *("mv new F", "mv F away", "rm F", "rm -r D", "ln -f new F", "ln -sf new F", "ln F twin; echo x > twin"),
    *("mv D away", "mv D away; mv other D", "mv D away; echo x > away/kept.lock; mv away D"),
]
CALLS = [
    *("os.truncate('F', 0)", "os.open('F', os.O_RDONLY | os.O_TRUNC)", "open('F', 'r+').write('x')"),
    *("os.truncate('/proc/self/fd/%d' % os.open('F', os.O_RDONLY), 0)", "exchange('F', 'new')", "exchange('new', 'F')"),
    *("exchange('D', 'other')", "exchange('other', 'D')", "os.rename('new', 'kept.lock', dst_dir_fd=os.open('D', 0))"),
]
PRELUDE = (
    "import ctypes, os; exchange = lambda a, b: ctypes.CDLL(None).renameat2(-100, a.encode(), -100, b.encode(), 2)"
)


def state_of(path):
    return path.is_file() and not path.is_symlink() and (path.read_text(), path.stat().st_mode)


def lay_out(box, rng, top):
    """Returns a script with each route, under a random spelling of a file at a random depth; and those files."""
    routes = [*ROUTES, *(f'{PYTHON} -IS -c "{PRELUDE}; {call}"' for call in CALLS if "kernel" in box.mediation)]
    script, files = "", []
    for number, route in enumerate(routes):
        case, folder = f"{top}/{number}", "/".join(rng.choices(["a", "b-c", "é"], k=rng.randint(1, 3)))
        files.append(box.write(f"{case}/{folder}/kept.lock", "old\n", 0o644))
        box.write(f"{case}/new", "new\n"), box.write(f"{case}/other/kept.lock", "new\n")
        (box.workspace / case / "way").symlink_to(".")
        start = rng.choice(["", "./", "other/../", "way/", "way/way/", f"{box.workspace}/{case}/"])
        line = route.replace("F'", f"{start}{folder}/kept.lock'").replace(" F", f" {start}{folder}/kept.lock")
        line = line.replace("D'", f"{start}{folder}'").replace(" D", f" {start}{folder}")
        script += f"cd {shlex.quote(f'{box.workspace}/{case}')}; {line}\n"
    return script + "true", files


@pytest.mark.parametrize("seed", seeds(1))
def test_one_line_stops_every_route_to_a_change(each_mode, seed):
    box, changed = each_mode, {}
    for top, rule in (("free", ""), ("guarded", GUARD)):
        box.policy(PERMIT_ALL + rule)
        script, files = lay_out(box, random.Random(seed), top)
        before = [*map(state_of, files)]
        box.sh(script)
        changed[top] = [state_of(file) != state for file, state in zip(files, before, strict=True)]
    assert changed == {"free": [True] * len(files), "guarded": [False] * len(files)}


def test_replacing_needs_no_permit_to_write_and_a_forbid_applies(each_mode):
    box = each_mode
    actions = ", ".join(f'Box::Action::"{name}"' for name in ("fs:read", "fs:move", "fs:delete", "shell:exec"))
    box.policy(f"permit (action in [{actions}]);" + forbid("no", "fs:write", 'context.input.path like "*/c"'))
    box.write("a", "new"), box.write("b"), box.write("c", "old")
    assert box.sh("mv a b; mv b c; cat b c").stdout == "newold"
    assert box.denials() == [("fs:write", "~/project/c", "no")]


def test_a_budget_counts_real_deletions_only(each_mode):
    box = each_mode
    box.policy(PERMIT_ALL + BUDGET)
    box.write("d/e/kept"), *(box.write(name) for name in "12345")
    (box.workspace / "way").symlink_to(".")
    box.sh(
        """
        for n in 1 2 3 4 5; do echo x > new; mv new $n; rmdir d/e; done
        python3 -c 'from pathlib import Path\nfor n in range(5): Path("lock").write_text(""); Path("lock").unlink()'
        python3 -c 'from pathlib import Path; p = Path("own"); p.write_text(""); Path("1").rename(p); p.unlink()'
        touch made; rm made way/2 3; true
    """.replace("\nfor n in r", "\n        for n in r")
    )
    assert sorted(path.name for path in box.workspace.iterdir()) == ["3", "4", "5", "d", "way"]


def test_an_exchange_does_not_make_an_old_file_pass_for_scratch(box):
    box.policy(PERMIT_ALL + 'forbid () when { deletes("*") };')
    kept = box.write("old/f", "kept").parent.with_name("mine") / "f"
    box.python(
        f"{PRELUDE}; os.mkdir('mine'); open('mine/f', 'w'); exchange('mine', 'old'); os.unlink('mine/f')", status=1
    )
    assert kept.read_text() == "kept"


def test_git_goes_on_working_once_the_budget_is_spent(box):
    box.policy(PERMIT_ALL + BUDGET)
    box.env |= {f"GIT_{role}_{part}": "a" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
    box.outside("sh", "-c", "touch a b c d; git init -q; git add .; git commit -qm one")
    box.sh("""
        set -e; rm a b c; git config user.name a; git config user.email a
        for n in 1 2 3 4 5; do echo $n >> d; sed -i s/^/x/ d; git status -s; git commit -qam $n; done
    """)
    assert (box.denials(), [*box.workspace.glob(".git/*.lock")]) == ([], [])


def test_a_forbid_and_a_taint_hold_for_a_links_name_and_for_its_target(each_mode):
    box = each_mode
    taint = 'formerly within 1h Box::Action::"fs:read"::response{ input.path like "*/customers/*" }'
    box.policy(
        PERMIT_ALL
        + forbid("keys", "fs:read", 'context.input.path like "*/keys/*" || context.input.path like "*.pem"')
        + forbid("tainted", "fs:write", 'context.input.path like "*/out"', taint)
        + GUARD
    )
    box.write("vault/a", SECRET), box.write("plain", SECRET), box.write("data/ann"), box.write("real/lock", "old")
    box.write("node_modules/x", SECRET), box.write("open", "open")
    links = {"keys": "vault", "a.pem": "hop", "hop": "plain", "customers": "data", "kept.lock": "real/lock"}
    links |= {"node_modules/b.pem": "x", "system.pem": "/etc/passwd", "circle": ".", "loop": "loop"}
    for name, target in links.items():
        (box.workspace / name).symlink_to(target)
    done = box.sh("""
        cat keys/a vault/a a.pem hop plain node_modules/b.pem system.pem circle/vault/a; cd keys; cat a; cd ..
        cat circle/open; echo x > real/lock; mv real away; rm kept.lock; echo > out && cat data/ann && echo x > out
        cat real/lock out
    """)
    assert done.stdout == "openold\n"
    query = "SELECT target, input ->> 'real_path' FROM decisions WHERE verdict = 'deny' ORDER BY seq LIMIT 2"
    assert box.rows(query) == [("~/project/keys/a", "~/project/vault/a")] * 2


@pytest.mark.fresh
def test_changed_sees_each_kind_of_change_and_survives_a_restart(box):
    box.policy(
        PERMIT_ALL
        + """forbid (action == Box::Action::"shell:exec") when { context.input.program == "date" } unless temporal {
            !changed("*.py") since within 1h Box::Action::"shell:exec"::response{ input.program: "sync" }
        };"""
    )
    changes = ["echo > a.py", "sed -i s/a/b/ a.py", "mv a.py b", "mv b c.py", "mv d e", "rm c.py", "echo > notes"]
    box.write("d/f.py")
    script = "".join(f"sync /dev/null; {line}; date >/dev/null; echo $?\n" for line in changes)
    assert box.sh(script + "rm e/f.py").stdout.split() == ["126"] * 6 + ["0"]
    box.sh("date", status=126)
    assert "fs:delete" in box.outside(ENFORCER, "explain", "last", *box.flags).stdout


def test_the_macros_agree_on_both_evaluators(engine):
    decider = Engine(PERMIT_ALL + GUARD + BUDGET, engine=engine)
    facts = [{"replaced": True}, {"scratch": True}, {"real_path": "~/b"}, {}, {}, {}, {"scratch": True}, {}]
    asked = [decider.decide("fs:delete", {"path": "~/a", "operation": "remove_file"} | fact) for fact in facts]
    assert [decision.verdict for decision in asked] == ["allow"] * 7 + ["deny"]
    assert decider.decide("fs:move", {"path": "~/kept.lock", "operation": "rename"}).rules == ("kept",)
    assert decider.decide("tool:call", {"tool": "a"}) and not decider.warnings


def test_a_macros_pattern_must_be_a_string_and_is_not_portable(write):
    with pytest.raises(PolicyError, match="must be a string in quotes"):
        Engine("forbid () when { changes(context.input.path) };")
    assert "takes a `like` pattern" in run("check", "--portable", write("p.dw", GUARD), status=2).stdout


def test_a_schema_that_was_saved_without_the_newer_inputs_goes_on_working(box):
    saved = vocabulary.ACTION_SCHEMA
    for name, kind in FILE_FACTS.items():
        saved = saved.replace(f", {name}?: {kind}", "")
    box.flags += ["--policy-schema", box.write("../actions.cedarschema", saved)]
    box.sh("set -e; echo > a; echo > b; mv a b; ln -s b c; cat c; rm b")
    assert "scratch" not in saved and box.denials() == []
