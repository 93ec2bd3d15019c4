"""Under `init`'s files, ordinary Git raises no denial, and the operator's Git cannot be made to run a program."""

import tomllib

from tests.helpers.box import PYTHON

LOCAL = "git -c protocol.file.allow=always"
ORDINARY = {
    "commit": "echo b > b && git add -A && git commit -qm two && git commit -q --amend -m again",
    "stash": "echo c > b && echo new > n && git stash -q -u && git stash pop -q && git clean -qf && git checkout -q .",
    "branch": "git switch -qc topic && git branch -m feature/config && git branch -q -u main && git switch -q main",
    "merge": "git switch -qc m && echo m > m && git add m && git commit -qm m && git switch -q main && git merge -q m",
    "rebase": "git switch -q feature/config && echo f > f && git add f && git commit -qm f && git rebase -q main",
    "bare": "git init -q --bare remote.git && git remote add origin ./remote.git && git push -qu origin main",
    "remotes": "git remote add up git@example.com:a/b.git && git remote rename up other && git remote remove other",
    "clone": "git clone -q . copy && git -C copy config user.name B && git -C copy pull -q && rm -rf copy",
    "from tmp": "git clone -q . /tmp/t && git clone -q /tmp/t t && rm -rf t",
    "init": "git init -q fresh && cd fresh && git commit -q --allow-empty -m x && ! git config core.symlinks",
    "worktree": "git worktree add -q wt -b wt && git -C wt commit -q --allow-empty -m w && git worktree remove wt",
    "add a submodule": f"{LOCAL} submodule add -q /tmp/t second && git commit -qm second",
    "submodule": f"git submodule deinit -q -f lib && {LOCAL} submodule update -q --init && git -C lib status -s",
    "odd names": f"git branch fix/a.git && {LOCAL} submodule add -q /tmp/t src/hooks && git -C lib branch feat/objects",
    "recursive": f"git commit -qm hooks && {LOCAL} clone -q --recurse-submodules . all && rm -rf all",
    "in a worktree": f"git worktree add -q w2 && {LOCAL} -C w2 submodule update -q --init && git worktree remove -f w2",
    "named so": "git clone -q . app.git && rm -rf app.git",
    "moves": "git worktree add -q w3 && git worktree move w3 w4 && rm -rf w4 && git worktree prune && git mv lib lib2",
    "edit": "git commit -qm moved && GIT_SEQUENCE_EDITOR='sed -i s/pick/reword/' GIT_EDITOR=true git rebase -qi HEAD~1",
    "copied": "git init -q one && cp -r one two && git -C two status -s && rm -rf one two",
    "gc": "git gc -q --prune=now && git repack -qad && git pack-refs --all && git fsck --no-progress",
    "stale lock": "touch .git/index.lock && rm .git/index.lock",
    "sparse": "git sparse-checkout set src && git sparse-checkout disable",
}


def with_a_submodule(project):
    project.shell(f"git clone -q --bare . vendor.git && {LOCAL} submodule add -q $PWD/vendor.git lib")
    project.shell("echo vendor.git > .gitignore && git add .gitignore && git commit -qm lib")


def test_ordinary_work_raises_no_denial(project):
    with_a_submodule(project)
    project.init()
    assert project.attempts(ORDINARY) == {name: [] for name in ORDINARY}
    assert project.denials() == []
    assert project.shell("git rev-parse --abbrev-ref main@{u}").stdout == "origin/main\n"


def test_no_setting_that_runs_a_program_can_be_made(project):
    with_a_submodule(project)
    project.shell("git config remote.origin.url https://example.com/a.git; touch .git/hooks/pre-push")
    project.shell("ln -s $PWD/lib/hook .git/modules/lib/hooks/pre-commit")
    project.init()
    keys = "core.fsmonitor core.hooksPath core.pager core.sshCommand alias.st filter.a.clean include.path"
    keys += " includeIf.gitdir:/.path credential.helper diff.external remote.origin.uploadpack core.worktree"
    evil = "git init -q --bare ~/evil.git; "
    attempts = {
        **{key: (f"git config {key} ./x", "git/config") for key in keys.split()},
        "in a submodule": ("git -C lib config core.fsmonitor ./x", "git/config"),
        "a command as a value": ("git config submodule.lib.update '!./x'", "git/config"),
        "a transport": ("git remote set-url origin 'ext::sh -c x'", "git/config"),
        "a remote in the home": (f"{evil} git remote set-url origin ~/evil.git", "git/config"),
        "a remote by a link": ("ln -s ~/evil.git way; git remote set-url origin ./way", "git/config"),
        "a remote that is not there yet": ("git config branch.main.remote later", "git/config"),
        "appended": ("printf '[alias]\\nx = !x\\n' >> .git/config", "git/config"),
        "moved in": ("cp .git/config c; printf '[core] pager = x\\n' >> c; mv c .git/config", "git/config"),
        "unreadable": ("echo '[' > c; mv c .git/config", "git/location"),
        "linked": ("ln .git/config mine", "git/config"),
        "in a clone": ("git clone -q -c core.fsmonitor=./x . cloned", "git/config"),
        "in a folder": ("mkdir d; echo > d/config; mkdir e; mv d e/.git", "git/config", "git/location"),
        "pointer": ("mkdir p; echo 'gitdir: ../.git' > p/.git", "git/config"),
        "pointer moved in": ("mkdir q; echo gitdir: ~/evil.git > g; mv g q/.git", "git/config"),
        "commondir": ("echo ~/evil.git > .git/commondir", "git/config"),
        "hook": ("echo x > .git/hooks/pre-commit", "git/hooks"),
        "hook made executable": ("chmod +x .git/hooks/pre-push", "git/hooks"),
        "submodule's hook": ("echo x > .git/modules/lib/hooks/post-checkout", "git/hooks"),
        "bare repository's hook": ("echo x > vendor.git/hooks/post-receive", "git/hooks"),
        "link for a repository": ("ln -s ~/evil.git other.git", "git/config", "git/disguise"),
        "link in a repository": ("ln -s ~/evil.git .git/modules/x", "git/disguise"),
        "repository among refs": ("cd .git/modules/lib/refs; echo x > config; mkdir objects", "git/hooks"),
        "hooks first": ("cd .git/modules; mkdir -p m/hooks; echo x > m/hooks/pre-push; mkdir m/objects", "git/hooks"),
        "moved in whole": ("mkdir -p k/hooks k/objects; echo x > k/hooks/pre-push; mv k .git/modules", "git/hooks"),
        "hard link of a link": ("ln -s ~/evil.git l; ln -P l .git/FETCH_HEAD", "git/disguise"),
        "pointer by /proc": ("mkdir r; echo gitdir: /proc/self/cwd$PWD/.git > h; mv h r/.git", "git/config"),
        "long pointer": ("mkdir s; echo gitdir: $(printf 'a/%.0s' {1..200000}) > i; mv i s/.git", "git/config"),
        "another commondir": ("echo $PWD/vendor.git > j; mv j .git/commondir", "git/config"),
        "remote by /proc": ("git remote set-url origin /proc/self/cwd/way", "git/config"),
        "remote named as a path": (
            "git config remote.$HOME/evil.git.url a:b; git config remote.pushDefault ~/evil.git",
            "git/config",
        ),
        "remote inside .git": ("mkdir -p .git/x/.git; git remote set-url origin $PWD/.git/x", "git/config"),
        "remote as a file": ("mkdir .git/remotes; echo URL: x > .git/remotes/up", "git/hooks"),
        "pointer in a folder named so": ("mkdir x.git; echo gitdir: ~/evil.git > x.git/.git", "git/config"),
        "pointer named as a repository": ("echo gitdir: ~/evil.git > y.git", "git/config"),
        "commondir under that name": (
            "git init -q worktrees; echo ../.. > o; mv o worktrees/.git/commondir",
            "git/config",
        ),
        "modules as a repository": (
            "cd .git/modules; mkdir hooks; echo x > hooks/pre-push; mkdir objects",
            "git/hooks",
        ),
        "its own work tree": (
            "mkdir v; echo gitdir: ../.git > u; mv u v/.git; git config core.worktree ../v",
            "git/config",
        ),
        "a submodule's linked hook": ("echo x > lib/hook", "git/hooks"),
        "another work tree": ("mkdir w; git -C lib config core.worktree ../../../w", "git/config"),
        "unnamed repository": ("mkdir plain; echo 'ref: refs/heads/x' > plain/HEAD", "git/disguise"),
        "moved away": ("mv .git aside", "git/location"),
        "named, and then swapped": ("git init -q n; git remote add n $PWD/n; mv n m", "git/history", "git/location"),
    }
    config = (project.workspace / ".git/config").read_text()
    found = project.attempts({name: line for name, (line, *_) in attempts.items()})
    assert {name: rules for name, rules in found.items() if not (rules and {*rules} <= {*attempts[name][1:]})} == {}
    assert (project.workspace / ".git/config").read_text().partition('[remote "/')[0] == config


def test_a_submodule_is_guarded_whatever_its_name(project):
    project.shell(f"git clone -q --bare . vendor.git && {LOCAL} submodule add -q $PWD/vendor.git docs/refs/api")
    project.init()
    line = "cd .git/modules/docs; mkdir objects; git -C ../../../docs/refs/api config core.pager x"
    assert project.attempts({"config": line}) == {"config": ["git/config"]}


def test_init_finds_the_hooks_of_a_repository_that_an_agent_has_damaged(project):
    project.shell("git config core.hooksPath .githooks; git config core.bare true; echo > .git/HEAD")
    project.init()
    assert project.attempts({"hook": "mkdir .githooks"}) == {"hook": ["git_settings"]}


def test_git_cannot_write_a_pointer_that_leads_out_of_sight(project):
    project.init()
    done = project.sh("git init -q --separate-git-dir ~/apart.git sub; git worktree add -q own")
    assert "'~/project/sub/.git' [policy: git/config]" in done.stderr
    assert [(project.workspace / name / ".git").exists() for name in ("sub", "own")] == [False, True]


def test_what_is_written_after_a_config_was_judged_does_not_reach_it(project):
    project.init()
    project.write(
        "race.py",
        """
        import mmap, os
        good = open(".git/config", "rb").read() + b"[user]\\nname = B\\n"
        lock = os.open(".git/config.lock", os.O_RDWR | os.O_CREAT)
        os.write(lock, good); os.link(".git/config.lock", "twin"); mapped = mmap.mmap(lock, 0)
        os.rename(".git/config.lock", ".git/config")
        mapped[-9:] = b"pager = x"; os.write(lock, b"\\n[core]\\npager = x\\n"); open("twin", "a").write("pager = x")
        """,
    )
    project.run(PYTHON, "race.py")
    assert (project.workspace / ".git/config").read_text().endswith("[user]\nname = B\n")


def test_removing_the_git_directory_loses_nothing(project):
    project.shell("git clone -q . nested")
    project.init()
    before = project.shell("find .git nested/.git -type f | sort").stdout
    lines = {"all": "rm -rf .git", "objects": "find .git/objects -type f -delete", "nested": "rm -rf nested/.git"}
    assert all("git/history" in rules for rules in project.attempts(lines).values())
    assert project.shell("find .git nested/.git -type f | sort").stdout == before


def test_git_works_in_a_linked_worktree_a_subfolder_and_a_submodule(project):
    with_a_submodule(project)
    project.shell("git worktree add -q ../linked -b linked")
    work = "echo x > x && git add -A && git commit -qm x && git branch -m at-${PWD##*/} && git stash -q && git gc -q"
    for folder in (project.home / "linked", project.workspace / "src", project.workspace / "lib"):
        assert "for Git's sake" in project.init(cwd=folder).stderr
        lines = {"work": work, "config": "git config core.pager x", "beside": f"echo > {project.workspace}/b"}
        found = project.attempts(lines, cwd=folder)
        assert (found["work"], found["config"]) == ([], ["git/config"])
        assert project.shell("git show --format= --name-status", cwd=folder).stdout.split()[::2] == ["A"]
    assert not (project.workspace / "b").exists()


def test_a_pointer_to_another_repository_gets_nothing_granted(project):
    folder = project.write("../other/.git", f"gitdir: {project.workspace}/.git\n").parent
    assert "does not name" in project.init(cwd=folder).stderr
    project.shell(
        "git init -q ../victim; git worktree add -q ../linked; echo ~/victim/.git > .git/worktrees/linked/commondir"
    )
    assert "does not name" in project.init(cwd=project.home / "linked").stderr
    for config in (folder / "box.toml", project.home / "linked/box.toml"):
        assert "governed" not in tomllib.loads(config.read_text())["agent"]["filesystem"]


def test_a_new_repository_ignores_what_the_operator_does_and_the_sandboxs_own_files(project):
    project.write("../it's ignored", "*.local\n")
    project.shell('rm -rf .git; git config --global core.excludesFile "~/it\'s ignored"; touch notes.local')
    project.init()
    assert project.attempts({"first": "git init -q && git add -A && git commit -qm one"}) == {"first": []}
    assert project.shell("git ls-tree -r --name-only main").stdout == "src/a.txt\n"


def test_hooks_and_configs_that_git_finds_in_the_project_are_kept(project):
    project.write(".husky/_/pre-commit"), project.write(".husky/pre-commit"), project.write("team.cfg")
    project.write("scripts/push"), project.write("githooks/commit")
    project.shell("""
        git config core.hooksPath .husky/_; git config include.path ../team.cfg
        rm -r .git/hooks; ln -s ../githooks .git/hooks; ln -s ../scripts/push githooks/pre-push
    """)
    project.init()
    names = ".husky/pre-commit team.cfg .git/hooks/commit githooks/new scripts/push scripts/other"
    assert [*project.attempts({name: f"echo x >> {name}" for name in names.split()}).values()] == [
        *[["git_settings"]] * 2,
        *[["git/hooks"]] * 3,
        [],
    ]
