"""Brokered mediation, for where no kernel will ask about each system call.

    agent --`alias`--> worker (`interpreters`) --messages--> `supervisor`, in `run` --> `serve`

The agent, the worker and every host program are each in a *static* sandbox, whose rights are fixed when it starts. The
agent's `bash` and `python` are *aliases*, which pass the call on to the worker. The worker can open no governed file,
so it asks the *supervisor*, which finds the object, has it judged, and acts on it.
"""
