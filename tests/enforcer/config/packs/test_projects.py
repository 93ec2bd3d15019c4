"""The packs `env`, `harness` and `sandbox`, in a project under `init`'s files."""

from tests.helpers.box import PYTHON, SECRET


def expect(project, attempts):
    assert project.attempts({line: line for line in attempts}) == attempts


def test_env_files_are_kept_unless_git_has_them_or_they_are_a_dependencys(project):
    project.write(".env.test", "MODE=test\n"), project.write(".env.ci", "A=1\n"), project.write(".env.example")
    project.shell("""
        git add -A; git commit -qm env; git switch -qc other; echo B=2 >> .env.test; echo C=3 > .env.new
        git add -A; git commit -qm other; git switch -q main; touch -d '1 hour ago' .env.test
        printf '.env\\n.env.local\\nconf\\n' > .gitignore; mkdir api; ln -s ../conf/api.vars api/.env
    """)
    for name in (".env", ".env.local", "conf/api.vars"):
        project.write(name, SECRET)
    project.init()
    forge = "git update-index --add --cacheinfo 100644,$(git hash-object -w src/a.txt),.env"
    expect(
        project,
        {
            "git add -A && git commit -qm all && git switch -q other && cat .env.new && git switch -q main": [],
            "echo D=4 >> .env.test && sed -i s/D/E/ .env.test && git commit -qam edited": [],
            "cp .env.test .env.test.tmp.1.a && mv .env.test.tmp.1.a .env.test && cat .env.example": [],
            "mkdir -p node_modules/a && cd node_modules && echo > a/.env && cat a/.env && mv a b && rm -r b": [],
            "mkdir a && sed -i.bak s/E/F/ .env.test && cp .env.test a && mv a b && git add -A && echo > .env.d.ts": [],
            "exec 3<> .env.swp && rm .env.swp": [],
            "cat .env.local": ["env/read"],
            "cat api/.env": ["env/read"],
            "cat conf/api.vars": ["env/read"],
            "mv conf elsewhere": ["env/read"],
            "mv .env node_modules/": ["env/read"],
            f"{forge} && cat .env": ["env/read"],
            "echo >> conf/api.vars": ["env/write"],
            "echo A=1 > src/.env": ["env/write"],
            "git diff --output=.env.local": ["env/write"],
            "rm .env": ["env/delete"],
        },
    )
    project.write(".env.ci", SECRET)  # Git does not have this content.
    expect(project, {"cat .env.ci": ["env/read"]})


def test_a_virtual_environment_may_be_named_env(project):
    project.shell(f"{PYTHON} -m venv --without-pip .env")
    project.init()
    expect(project, {"ls .env && cp -a .env old && rm -r .env && old/bin/python -m venv --without-pip .env": []})


def test_git_may_check_out_instructions_and_nothing_may_change_settings(project):
    project.write(".claude/skills/a/SKILL.md", "one"), project.write(".claude/settings.json", "{}")
    project.write("shared/mcp.json", "{}")
    project.shell("""
        ln -s shared/mcp.json .mcp.json; git add -A; git commit -qm one; git switch -qc other; git rm -qr .claude/skills
        mkdir -p .claude/skills/b; echo two > .claude/skills/b/SKILL.md; git add -A; git commit -qm two
        git switch -qc hooked; echo '{"hooks": {}}' > .claude/settings.json; git commit -qam three; git switch -q main
    """)
    project.init()
    kept = ["harness/settings"]
    expect(
        project,
        {
            'git switch -q other && git switch -q main && test -z "$(git status -s)"': [],
            "git worktree add -q .claude/worktrees/w && cd .claude/worktrees/w && echo x >> src/a.txt": [],
            "echo x > .claude/worktrees/w/.claude/settings.json": kept,
            "git worktree remove -f .claude/worktrees/w && git clone -q . copy && rm -rf copy": [],
            "mkdir -p node_modules/a/.claude && echo x > node_modules/a/.claude/settings.json": [],
            "mv node_modules/a/.claude src/": kept,
            "echo x > .claude/skills/a/SKILL.md": kept,
            "echo x > .claude/settings.local.json": kept,
            "git checkout -q hooked -- .claude/settings.json": kept,
            "git clone -q . .opencode": kept,
            "mkdir -p .pi/extensions/node_modules && echo x > .pi/extensions/node_modules/index.ts": kept,
            "git worktree add -q .strands -b other2": kept,
            "echo x > shared/mcp.json": kept,
            "ln -s node_modules/a/.claude .codex": kept,
            "echo x > src/box.toml": ["sandbox/settings"],
        },
    )
    assert (project.workspace / ".claude/settings.json").read_text() == "{}"


def test_a_workspace_may_lie_in_a_harnesss_folder_or_in_a_git_directory(project):
    folder = project.write("../.codex/worktrees/all.git/.env.tools/app.git/a").parent
    project.init(cwd=folder)
    lines = {
        "work": "mkdir hooks && echo x > config && ln -s config hooks/c && rm -r a config hooks",
        "settings": "mkdir .codex && echo > .codex/config.toml",
    }
    assert project.attempts(lines, cwd=folder) == {"work": [], "settings": ["harness/settings"]}
