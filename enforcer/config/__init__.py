"""`box.toml`: Strands Box's config, with the keys that enforcer adds.

A **table** is a struct that mirrors one table of the file. msgspec checks its keys, types and simple constraints, so a
new key is a new field. A function beside the struct checks what involves several keys, and gives the form that the rest
of enforcer uses, such as a `Config` or a `Route`. A **key** is a place in the file, which every refusal names.

Something is **unbuilt** if Box's format has it and this version cannot do it. Such a config loads, and does not run.

Whether the paths in a config exist and may be granted is for `enforcer.sandbox.plan.grants` to say.
"""
