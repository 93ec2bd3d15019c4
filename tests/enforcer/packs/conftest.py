import pytest

from tests.support import ENFORCER


@pytest.fixture
def project(box):
    """A repository with one commit. `start` runs `init`, and `attempts` runs lines under what that wrote."""
    box.write("../.gitconfig", "[user]\nname = A\nemail = a@example.com\n[init]\ndefaultBranch = main\n")
    box.write("src/a.txt", "a\n")
    box.shell = lambda script, **options: box.outside("bash", "-ec", script, **options)
    box.shell("git init -q && git add -A && git commit -qm one")
    box.flags = []
    box.init = lambda *flags, **options: box.outside(ENFORCER, "init", *flags, **options)

    def attempts(lines, **options):
        """By name, the rules that denied each. One that fails with no denial has its status instead."""
        script = "".join(f"echo '@ {name}'; ({line}) >/dev/null; echo \"status $?\"\n" for name, line in lines.items())
        shown = box.sh(f"exec 2>&1\n{script}", **options).stdout
        found = {}
        for part in f"\n{shown}".split("\n@ ")[1:]:
            rules = {rule.partition("]")[0] for rule in part.split("[policy: ")[1:]}
            rules |= {"default-deny"} if "[default-deny]" in part else set()
            rules |= {"floor"} if "[enforcement:" in part else set()
            status = part.rstrip().rpartition("status ")[2]
            found[part.partition("\n")[0]] = sorted(rules) or (status != "0" and part) or []
        return found

    box.attempts = attempts
    return box
