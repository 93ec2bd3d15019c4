"""Tool calls as the built-in actions, whichever harness, framework or transcript they come from.

A **tool call** has a name and arguments. A **mapper**, from the harness's descriptor, turns it into **effects**: the
requests that the sandbox and the gateway would raise for the same deed. For a shell tool, that means parsing the line
and knowing which files each program names. Mappers look at files only through an `AgentMachine`, and all their work
has a **budget**. If the effects cannot be told, the call is `NotUnderstood`, and is denied.

A tool that has a JSON Schema can also have a **typed action** of its own, whose inputs are its arguments.
"""
