"""A Unix socket in the state directory, which only its owner can open."""

import os
import socket
from pathlib import Path

from enforcer.base.paths import socket_address
from ingest.errors import StateError


def private_listener(state: Path, name: str) -> socket.socket:
    """The caller holds the state directory's lock, so a socket that is already there has no server."""
    listener, mask = socket.socket(socket.AF_UNIX), os.umask(0o077)
    try:
        (state / name).unlink(missing_ok=True)
        with socket_address(state, name) as address:
            os.umask(0o177)
            listener.bind(address)
        listener.listen(1024)
    except OSError as error:
        listener.close()
        raise StateError(f"cannot listen on {state / name}: {error}") from None
    finally:
        os.umask(mask)
    return listener
