"""The `serve` that `run` starts. Its arguments are `state=DIR`, `policy=FILE` and likewise for any other file."""

import gc
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    os.setsid()  # Some builds of Python, such as conda's, cannot have `posix_spawn` do it.
    gc.disable()  # Until it listens, since a run is waiting.
    from enforcer.base.failures import reported
    from enforcer.decision.policy import PolicyFiles
    from enforcer.server.main import Options, serve

    named = dict(argument.split("=", 1) for argument in sys.argv[1:])
    state, config = Path(named.pop("state")), named.pop("config", None)
    observe = bool(named.pop("observe", None))
    try:
        files = PolicyFiles(**named, config=config)
        serve(Options(files, state, None, "incremental", False, config, observe=observe, transient=True))
    except Exception as error:
        sys.exit(reported(error))
