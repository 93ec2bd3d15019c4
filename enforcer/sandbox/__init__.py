"""The sandbox in which `enforcer run` starts an agent, and the enforcement point for its files and programs.

A `plan` says what each sandbox holds. Inside, an *operation* is something that a process wants done, such as a rename.
It comes to some *accesses*, each of a real path. The *judge* lets those pass that a grant covers, refuses those that no
policy may allow, and has `serve` decide the rest, together with the *facts* that the run knows of each file. Only then
is the operation carried out, outside the sandbox, on the very object that was judged.

*Mediation* is how operations reach the judge. In kernel mediation (`linux`), each system call is intercepted. In
`brokered` mediation, every sandbox has fixed rights, and the agent's shell and Python are interpreters that ask.

This package speaks to `serve` only through `ipc`, and holds no policy logic.
"""
