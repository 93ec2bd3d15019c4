import re

from tests.helpers.support import ENFORCER


def test_run_warns_of_a_deny_entry_that_is_nearly_a_files_name(box):
    for name in ("secrets.yaml", "config/prod.key", "Private/notes", ".venv/a", ".npmrc", "token", "tokens"):
        box.write(name)
    meant = {"secerts.yaml": "secrets.yaml", "confg/prod.key": "config/prod.key", "private": "Private"}
    sound = ["not-made-yet", "confg/other", ".env", ".netrc", "token", "tokens", "tokenz"]
    box.config(deny=[f"~/project/{name}" for name in (*meant, *sound)])
    said = box.outside(ENFORCER, "run", *box.flags, "--dry-run", "--", "true")
    warned = r"warning: `deny` has ~/project/(.*), which does not exist; did you mean ~/project/(.*)\?"
    assert dict(re.findall(warned, said.stdout + said.stderr)) == meant
