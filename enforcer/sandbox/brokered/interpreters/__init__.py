"""The worker of a brokered run: a shell (bashkit) and a Python (Monty). All of this runs inside a sandbox.

The `worker` has a process ready for each call of an alias. That process can open no governed file and start no host
program: it sends `messages` to the supervisor, through `remote`.

Start reading at `commands`, which has each command decided and then runs it: as a shell, as Python, as a built-in
utility, or as a host program.
"""
