"""The Linux sandbox: bubblewrap's namespaces, Landlock as the floor, and a seccomp supervisor.

A sandboxed process can open, create and change no file by itself. Each such system call is handed to the supervisor,
which copies its arguments once, finds the object, has that object judged, and then acts on it in the caller's place.
So nothing that the caller changes meanwhile can matter.

Building a sandbox: `requirements`, `bubblewrap`, `launch`, and inside it `landlock` and `seccomp`.

Serving it: the `supervisor` receives a `call`, and `dispatch` gives it to `opens`, `names`, `attributes`, `sockets` or
`programs`, which `resolve` paths. A program cannot be started by proxy, so `tracing` checks what did start before it
runs, and sees how it ends. A tool's caller becomes a `stand_in`. `terminal` keeps job control working.
`drafts` holds what Git writes in place until that can be judged.

For a brokered run, `static` builds a sandbox with no supervisor, from `mounts`.

`kernel` and `machine` are the system calls that Python lacks, and all that differs between x86-64 and aarch64.
"""
