"""A private network with only a loopback, on which the model vendors' names lead to a mock.

A real harness dials its vendor by default. In here neither it nor the gateway can reach, or even look up, any other
host. Run as `offline.py FOLDER` in new namespaces, this sets the network up, sends the listener of port 443 on its
standard input, and holds the namespaces open until that closes.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

VENDORS = ("api.anthropic.com", "platform.claude.com", "api.openai.com")
_SIOCSIFFLAGS, _UP = 0x8914, 1

if __name__ == "__main__":
    for name, text in (("hosts", f"127.0.0.1 localhost {' '.join(VENDORS)}\n"), ("nsswitch.conf", "hosts: files\n")):
        with open(path := os.path.join(sys.argv[1], name), "w") as file:
            file.write(text)
        subprocess.run(["mount", "-n", "--bind", path, f"/etc/{name}"], check=True)
    if os.path.isdir("/var/run/nscd"):  # It would look names up in the machine's own network.
        subprocess.run(["mount", "-n", "-t", "tmpfs", "none", "/var/run/nscd"], check=True)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP))
    with socket.create_server(("127.0.0.1", 443)) as listener, socket.socket(fileno=0) as parent:
        socket.send_fds(parent, [b"."], [listener.fileno()])
        parent.recv(1)
