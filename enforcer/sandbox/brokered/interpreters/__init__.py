"""The worker of a brokered run: a shell (bashkit) and a Python (Monty). All of this runs inside a sandbox.

The `worker` has a process ready for each call of an alias. That process can open no governed file and start no host
program: it sends `messages` to the broker, through `remote`.

- `commands` has each command decided, and then runs it: as a `shell`, as `python`, as one of bashkit's `utilities` or
  of our own `extras`, as `curl`, or as a host program. `names` says which are which.
- `mount` is the broker as bashkit's file system, and `streams` are a command's input and output.
  `machine` sets bashkit up, with `pipes`, and `python_files` and `python_sys` do so for Monty.
"""
