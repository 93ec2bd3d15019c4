"""`check` warns of rules that cannot do what they say, and of no others."""

import pytest

from compiler.check_box import file_patterns
from tests.helpers.support import HOME, compiled, conformance_cases


def action(name):
    return f'Box::Action::"{name}"'


def rule(effect, actions, condition="true"):
    listed = ", ".join(map(action, actions.split()))
    scope = f"action in [{listed}]" if listed else "action"
    return f"{effect} (principal, {scope}, resource) when {{ {condition} }};\n"


def past(name, fields="", kind="response"):
    return f"{action(name)}::{kind}{{ {fields} }}"


def after(*event):
    return f"temporal {{ formerly within 1h {past(*event)} }}"


def warnings(policy):
    result = compiled(policy, None)
    assert result.errors == [] and result.program
    return [f"{warning.message}; {warning.help}" for warning in result.diagnostics]


def each_way(name, field, operator, text):
    """The same test in Cedar, in a pattern, and on a variable."""
    constraint = f'input.{field}{":" if operator == "==" else " like"} "{text}"'
    variable = f'exists (v: String). (formerly within 1h {past(name, f"input.{field}: v")} && v {operator} "{text}")'
    yield rule("forbid", name, f'context.input has {field} && context.input.{field} {operator} "{text}"')
    yield rule("forbid", "tool:call", after(name, constraint))
    yield rule("forbid", "tool:call", f"temporal {{ {variable} }}")


DEAD = [
    ("fs:read", "path", "like", "secrets/*", 'write `like "*/secrets/*"`'),
    ("fs:read", "path", "==", "./.env", 'write `like "*/.env"`'),
    ("fs:read", "path", "like", "~ann/*", "never a relative path"),
    ("fs:read", "path", "like", "$HOME/.ssh/*", "`$HOME` is not expanded"),
    ("fs:read", "path", "like", "/home/${USER}/*", "`${USER}` is not expanded"),
    ("fs:read", "path", "==", "~/.ssh/*", 'write `like "~/.ssh/*"`'),
    ("fs:read", "path", "like", "*.{pem,key}", "the only wildcard"),
    ("fs:read", "path", "like", "*/key[0-9]", "the only wildcard"),
    ("fs:read", "path", "like", "~/a//*", "`//`"),
    ("fs:read", "path", "like", "~/a/../b/*", "`..`"),
    ("fs:read", "real_path", "like", f"{HOME}/*", "spell the home directory"),
    ("fs:read", "workspace_path", "like", "/src/*", "relative to the workspace"),
    ("fs:read", "workspace_path", "like", "~/src/*", "relative to the workspace"),
    ("fs:read", "workspace_path", "like", "./src/*", "write `src/*`"),
    ("fs:read", "workspace_path", "like", "../*", "`..`"),
    ("fs:read", "workspace_path", "==", "src/", "never ends in `/`"),
    ("shell:spawn", "program_path", "==", "git", "never a relative path"),
    ("shell:spawn", "cwd", "like", "~/project*", "with no `~`"),
    ("shell:spawn", "program", "==", "git push", "one word"),
    ("shell:spawn", "program", "==", "python*", "only after `like`"),
    ("shell:exec", "program", "==", "git", "started by a `shell:spawn`"),
    ("net:connect", "host", "==", "https://slack.com/api", "write `slack.com`"),
    ("net:connect", "host", "like", "*://*.slack.com", "write `*.slack.com`"),
    ("net:connect", "host", "==", "slack.com:443", "no port"),
    ("net:connect", "host", "like", "*.slack.com:*", "no port"),
    ("net:connect", "host", "like", "10.0.0.1:*", "no port"),
    ("net:connect", "host", "==", "slack.com/api", "no path"),
    ("net:connect", "host", "==", "*.slack.com", 'write `like "*.slack.com"`'),
    ("net:connect", "host", "==", ".slack.com", 'write `like "*.slack.com"`'),
    ("net:connect", "host", "==", "[::1]", "no brackets"),
    ("net:connect", "host", "==", "bücher.example", "`xn--`"),
    ("net:connect", "host", "==", "a.com,b.com", "never has `,`"),
    ("net:connect", "ip", "like", "10.*/8", "match a range"),
    ("http:request", "method", "==", "post", "write `POST`"),
    ("http:request", "path", "like", "api/*", "write `/api/*`"),
    ("http:request", "path", "like", "https://slack.com/*", "compare the host in `host`"),
    ("http:request", "path", "like", "/search?q=*", "no query"),
    ("http:request", "path", "==", "/v1/*", "only after `like`"),
    ("http:request", "path", "like", "*/my files/*", "write `*/my%20files/*`"),
    ("mcp:call", "method", "==", "POST", "is MCP's"),
    ("mcp:call", "tool", "==", "mcp__crm__find", "the server's own name"),
]
ALIVE = [
    *(("fs:read", "path", "like", text) for text in ("*", "~*", "~/*", "*/.*", "*..*", "**/a", "*/[id].tsx", "*/a\\*")),
    *(("fs:read", "path", "==", text) for text in ("~", "/", "/a/$id.tsx", "/a/Outer$INNER", "/a/{{name}}", "/a/...")),
    *(("fs:read", "workspace_path", "==", text) for text in (".", ".env", "..a", "~$draft.docx", "src/a.py")),
    *(("net:connect", "host", "==", text) for text in ("::1", "2001:db8::443", "10.0.0.1", "a_b.example")),
    *(("net:connect", "host", "like", text) for text in ("*.slack.com", "fd00:*", "*:*")),
    *(("http:request", "path", "like", text) for text in ("*", "/v1/*", "*.json", "*%*", "/a//b", "/$batch", "/a%2Fb")),
    ("http:request", "path", "==", "*"),
    ("http:request", "method", "like", "P*"),
    ("mcp:call", "method", "==", "tools/call"),
    ("shell:exec", "program", "==", "cd"),
    ("shell:exec", "program", "like", "python*"),
    ("shell:exec", "arg1", "==", "*"),
    ("shell:spawn", "program", "==", "python"),
]


@pytest.mark.parametrize(("name", "field", "operator", "text", "words"), DEAD)
def test_a_literal_that_no_event_has_gets_one_warning(name, field, operator, text, words):
    for policy in each_way(name, field, operator, text):
        (warning,) = warnings(policy)
        assert words in warning


def test_a_literal_that_an_event_can_have_gets_none():
    assert warnings("".join(policy for case in ALIVE for policy in each_way(*case))) == []


def test_a_rule_on_several_families_is_dead_only_if_it_is_for_each():
    def about_literals(field, text):
        policy = rule("forbid", "", f'context.input has {field} && context.input.{field} == "{text}"')
        return [warning for warning in warnings(policy) if "across families" not in warning]

    assert about_literals("path", "~/a") == about_literals("path", "/a//b") == about_literals("method", "ping") == []
    assert len(about_literals("path", "a")) == len(about_literals("method", "post")) == 1


def test_a_host_means_the_same_for_a_connection_and_a_request():
    assert warnings(rule("forbid", "net:connect http:request", 'context.input.host == "a.example"')) == []


IN_RANGE = 'context.input has ip && context.input.ip like "10.*"'
COUNT = f"temporal {{ count_within(1h, {past('http:request')}) %s }}"
LOCK = 'context.input.path like "*/uv.lock"'
UNTESTED = "temporal { !%s since within 1d " + past("shell:spawn") + " }"
SOURCE = 'input.path like "*.py"'


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        (rule("permit", "net:connect", IN_RANGE), "with no address"),
        (rule("permit", "net:connect", "context has input.ip4") + rule("permit", "net:connect"), "with no address"),
        (rule("permit", "fs:write", after("http:request")), "waits for an allowed `http:request`"),
        (rule("permit", "fs:write", after("fs:read", 'verdict: "allow"', "request")), "an allowed `fs:read`"),
        (rule("permit", "fs:write", COUNT % ">= 1"), "an allowed `http:request`"),
        (rule("permit", "fs:read", after("fs:read")), "an allowed `fs:read`"),
        (rule("permit", "fs:read", UNTESTED % past("fs:delete")), "an allowed `shell:spawn`"),
        (rule("forbid", "fs:write", LOCK), 'changes("*/uv.lock")'),
        (rule("forbid", "fs:write fs:delete", LOCK), "guard the file from `fs:move`;"),
        (rule("forbid", "fs:write", LOCK) + rule("forbid", "fs:delete fs:move", LOCK.replace("uv", "a")), "guard"),
        (
            rule("forbid", "fs:write", 'context.input has workspace_path && context.input.workspace_path == "a"'),
            '"*/a"',
        ),
        (rule("forbid", "shell:spawn", "!" + UNTESTED % past("fs:write", SOURCE)), 'changed("*.py")'),
        (rule("forbid", "shell:spawn", after("fs:write", SOURCE)), 'changed("*.py")'),
        ('@descripton("Why") forbid();', "did you mean `@description`?"),
        ('@Description("Why") forbid();', "did you mean `@description`?"),
        ('@ID("a") forbid();', "did you mean `@id`?"),
        ('@delayed("a while") forbid();', "did you mean `@delay`?"),
        ("@ask_user forbid();", "did you mean `@ask`?"),
    ],
)
def test_a_rule_that_cannot_do_its_job_gets_one_warning(policy, words):
    (warning,) = warnings(policy)
    assert words in warning


def test_permits_that_wait_for_each_other_both_get_a_warning():
    policy = rule("permit", "fs:read", after("http:request")) + rule("permit", "http:request", after("fs:read"))
    assert len(warnings(policy)) == 2


@pytest.mark.parametrize(
    "policy",
    [
        rule("forbid", "net:connect", IN_RANGE),
        rule("permit", "net:connect", f"!(context.input has ip) || ({IN_RANGE})"),
        rule("permit", "net:connect", "!(context.input has ip)") + rule("permit", "net:connect", IN_RANGE),
        rule("permit", "fs:write", after("http:request")) + rule("permit", "http:request"),
        rule("permit", "fs:write", after("http:request", "", "request")),
        rule("permit", "fs:write", "!" + after("http:request")),
        rule("permit", "fs:write", f"{after('http:request')} || {LOCK}"),
        rule("permit", "http:request", COUNT % "< 3"),
        rule("permit", "fs:write", after("data:resolve")),
        rule("permit", "http:request", after("fs:write")) + rule("permit", "fs:move"),
        rule("permit", "http:request", after("fs:read")) + rule("permit", "shell:spawn"),
        rule("permit", "fs:write", LOCK),
        rule("forbid", "fs:write fs:delete fs:move", LOCK),
        rule("forbid", "fs:write", LOCK) + rule("forbid", "fs:delete", LOCK) + rule("forbid", "fs:move", LOCK),
        rule("forbid", "fs:write fs:move", LOCK) + f"forbid (action == {action('fs:delete')});",
        rule("forbid", "fs:write", f"!({LOCK})"),
        rule("forbid", "fs:write", f'{LOCK} && context.input.operation == Box::FsWriteOperation::"set_permissions"'),
        rule("forbid", "fs:write", f"{LOCK} && temporal {{ count_within(1h, {past('fs:write', SOURCE)}) > 9 }}"),
        rule("forbid", "shell:spawn", after("fs:write")),
        rule(
            "forbid", "shell:spawn", after("fs:write", SOURCE + ', input.operation: Box::FsWriteOperation::"symlink"')
        ),
        rule("forbid", "shell:spawn", "!" + after("fs:write", 'input.path like "*/REVIEW.md"')),
        rule("forbid", "tool:call", " || ".join(after(f"fs:{verb}", SOURCE) for verb in ("write", "delete", "move"))),
        '@task("billing") @idea("a") @decision("b") @relay("c") @owner("d") forbid();',
    ],
)
def test_a_sound_rule_gets_none(policy):
    assert warnings(policy) == []


@pytest.mark.parametrize("path", conformance_cases("box/policies/*.dw"))
def test_boxs_own_policies_get_none_of_these(path):
    assert {warning.code for warning in compiled(path.read_text(), None).diagnostics} <= {"counts-denied"}


def test_a_workspace_path_is_watched_as_a_pattern_on_the_whole_path():
    named = 'context.input has workspace_path && context.input.workspace_path like "secrets/*"'
    (only,) = compiled(rule("forbid", "fs:read", named), None).rules
    assert [*file_patterns(only)] == [("fs:read", ("", "/secrets/", ""))]
