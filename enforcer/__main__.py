import sys

if not sys.flags.safe_path:
    del sys.path[0]  # The current directory may be an agent's to write.

from enforcer.cli import main

main(prog_name="enforcer")
