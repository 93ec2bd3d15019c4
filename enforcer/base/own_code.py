"""Where this process's code comes from. An agent that could write there would run outside its sandbox next time."""

import os
import site
import sys

import enforcer

_PACKAGES = ("ingest", "rules", "compiler", "traces", "enforcer")


def own_code() -> list[str]:
    packages = os.path.dirname(os.path.abspath(enforcer.__path__[0]))
    parts = ("bin", "lib", "lib64", "pyvenv.cfg")
    return [
        sys.executable,
        *(os.path.join(prefix, part) for prefix in {sys.prefix, sys.base_prefix} for part in parts),
        *(os.path.join(packages, package) for package in _PACKAGES),
        *([site.getusersitepackages()] if site.ENABLE_USER_SITE else []),
        *([os.path.abspath(sys.argv[0])] if os.path.isfile(sys.argv[0]) else []),
    ]
