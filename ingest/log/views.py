"""The SQL views, over a relation named `log`. They are a public interface: columns may be added, and never removed."""

from ingest.vocabulary import ACTION_TYPE

_WHEN = "seq, make_timestamp(time_ns // 1000) AS time, 'live' AS source, session, channel, request_id"
_DECISION = "verdict, cause, rules, reason"


def _text(*names: str) -> str:
    return ", ".join(f"input ->> '$.{name}' AS {name}" for name in names)


def _typed(name: str, type_: str = "BIGINT", column: str = "input") -> str:
    return f"TRY_CAST({column} ->> '$.{name}' AS {type_}) AS {name}"


def _requests(actions: str, columns: str, outcome: str) -> str:
    """One row for each request of these actions, with how it ended."""
    return f"""
        SELECT {_WHEN}, action, {columns}, {_DECISION}, outcome, {outcome}, outcome_error AS error
        FROM log LEFT JOIN (
            SELECT request_id, any_value(kind) AS outcome, any_value(output) AS outcome_output,
                any_value(error) AS outcome_error
            FROM log WHERE verdict IS NULL AND {actions} GROUP BY request_id
        ) USING (request_id)
        WHERE verdict IS NOT NULL AND {actions}"""


def _built_in(*patterns: str) -> str:
    return f"(action_type = '{ACTION_TYPE}' AND (" + " OR ".join(f"action LIKE '{like}'" for like in patterns) + "))"


_STATUS = _typed("status", column="outcome_output")

VIEWS = {
    "events": f"""
        SELECT {_WHEN}, action, kind, input, output, error, verdict, target, principal, resource, action_type, time_ns
        FROM log""",
    "decisions": f"""
        SELECT {_WHEN}, action, target, {_DECISION}, errors, input, principal, resource, policy
        FROM log WHERE verdict IS NOT NULL""",
    "files": _requests(_built_in("fs:%"), _text("path", "operation"), "outcome_output ->> '$.result' AS result"),
    "commands": _requests(
        _built_in("shell:%"),
        f"{_text('command', 'program', 'program_path', 'arg1', 'arg2', 'cwd')}, {_typed('arg_count')}",
        _STATUS,
    ),
    "connections": _requests(
        _built_in("net:connect"), f"{_text('host', 'ip')}, {_typed('port')}", "outcome = 'response' AS connected"
    ),
    "requests": _requests(
        _built_in("http:request"),
        f"{_text('method', 'host', 'path')}, {_typed('port')}, {_typed('body_bytes')}, "
        + _typed("intercepted", "BOOLEAN"),
        f"{_STATUS}, {_typed('reply_bytes', column='outcome_output')}",
    ),
    "tool_calls": _requests(
        f"({_built_in('mcp:call', 'tool:call')} OR action_type NOT IN ('{ACTION_TYPE}', '', '?'))",
        f"""CASE WHEN action_type = '{ACTION_TYPE}' THEN input ->> '$.server' END AS server,
            CASE WHEN action_type = '{ACTION_TYPE}' THEN input ->> '$.method' END AS method,
            CASE WHEN action_type = '{ACTION_TYPE}' THEN input ->> '$.tool' ELSE action END AS tool, input""",
        "outcome_output AS output",
    ),
    "sessions": """
        SELECT session, source, min(time) AS started, max(time) AS ended, count(*) AS events,
            count(verdict) AS requests, count(*) FILTER (verdict = 'allow') AS allowed,
            count(*) FILTER (verdict = 'deny') AS denied
        FROM events WHERE session IS NOT NULL GROUP BY session, source""",
}

CREATE_VIEWS = "".join(f"CREATE OR REPLACE VIEW {name} AS {query};" for name, query in VIEWS.items())
