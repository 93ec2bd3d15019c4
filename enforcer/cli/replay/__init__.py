"""The `replay` and `explain` commands.

- `options` become a `plan`, and `judging` does that for one part of one history.
- `parts` splits histories, and runs their parts here, in other processes or on a Dask cluster.
- `command` prints the result, with `progress`. `explaining` is `explain`.
"""
