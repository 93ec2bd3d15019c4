"""What an event is, and the log that keeps it. Internal: the public API is the `enforcer` package.

An **event** is the one record that everything else passes around: a request, or its response or error. Its fields hold
Cedar's **values**, as plain Python objects. A **schema** says what events may look like, and plain JSON becomes an
event only by conforming to one.

The **built-in actions**, such as `fs:read`, are the vocabulary in which the sandbox, the gateway, hooks and imports all
describe what an agent does. Each builds an action's **inputs** with the same function, and spells paths and URLs in
the same way, so one rule covers them all. A **harness** is a program that gives a model its tools. Its descriptor says
which requests each **tool call** raises.

The **log** keeps events in a state directory: first in a journal, and then in DuckDB.

Nothing here knows about policies.
"""
