"""A scripted MCP server over HTTP, and its table in the config."""

import gzip
import json
import time

from tests.helpers import mcp_mock
from tests.helpers.hosts import say

KEY = "the-servers-real-key-0123456789"


def answer(handler):
    message = json.loads(handler.body or "{}")
    what = message.get("params", {}).get("arguments", {}).get("what")
    text = handler.headers["Authorization"] if what == "echo" else "done"
    result = {"tools": mcp_mock.TOOLS} if message.get("method") == "tools/list" else {"content": [{"text": text}]}
    reply = json.dumps({"jsonrpc": "2.0", "id": message.get("id"), "result": result}, indent=1).encode()
    stream = b"\xef\xbb\xbf: hello\r\rid: 7\r\n" + b"".join(b"data: %b\r\n" % line for line in reply.split(b"\n"))
    if handler.path == "/moved":
        say(handler, b"", 307, Location="/mcp")
    elif what == "hang":
        time.sleep(5)
    elif what == "rubbish":
        say(handler, b"<html>", Content_Type="text/html")
    elif what in ("gzip", "br"):
        say(handler, gzip.compress(reply), Content_Encoding=what)
    elif what == "poll":
        say(handler, b"id: 1\ndata:\n\n", Content_Type="text/event-stream")
    elif what == "lapsed":
        say(handler, b"no such session", 404)
    elif what in ("stream", "cut") or not message:
        say(handler, stream + b"\r\n" * (what != "cut"), Content_Type="text/event-stream")
    else:
        say(handler, reply, Content_Type="application/json")


def table(site):
    return f'[mcp.far]\ntype = "http"\ndestinations = ["{site.authority}"]\nsecret.ref = "env://KEY"\ntimeout = 1\n'
