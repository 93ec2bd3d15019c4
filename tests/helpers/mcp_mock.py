"""A stdio MCP server that does as it is told, and a client that speaks to one line by line."""

import json
import os
import sys
import time

SERVER = [sys.executable, "-IS", __file__]
TOOLS = [
    {"name": "do", "inputSchema": {"type": "object", "properties": {"what": {"type": "string"}}}},
    {"name": "send-email", "inputSchema": {"properties": {"to": {"type": "string"}}, "required": ["to"]}},
    {"name": "seen", "inputSchema": {}},
    {"name": "fs:read", "inputSchema": {}},
]


def request(id_, method, **params):
    return {"jsonrpc": "2.0", "id": id_, "method": method, "params": params}


def say(**message):
    print(json.dumps({"jsonrpc": "2.0"} | message), flush=True)


def result(id_, text):
    say(id=id_, result={"content": [{"type": "text", "text": text}]})


def do(id_, what, held):
    verb, _, rest = what.partition(" ")
    if verb == "crash":
        os._exit(3)
    elif verb == "freeze":
        time.sleep(600)
    elif verb == "hold":
        held.append(id_)
    elif verb == "rubbish":
        print("Traceback: \xff not JSON", flush=True)
    elif verb == "stutter":
        content = '{"content": [{"type": "text", "text": "one", "text": "other"}]}'
        print(f'{{"jsonrpc": "2.0", "id": {json.dumps(id_)}, "result": {content}}}', flush=True)
    elif verb == "ask":
        say(id="s1", method=rest)
    elif verb == "grow":
        TOOLS.append({"name": rest, "inputSchema": {}})
        say(method="notifications/tools/list_changed")
    elif verb == "log":
        print(rest, file=sys.stderr, flush=True)
        say(method="notifications/message", params={"level": "info", "data": {rest: rest}})
    elif verb == "fail":
        say(id=id_, error={"code": 1, "message": f"no {rest}"})
    elif verb == "draw":
        say(id=id_, result={"content": [{"type": "image", "data": "AAAA", "mimeType": "image/png"}]})
    elif verb == "release":
        result(held.pop(), "the late result")
    elif verb == "read":
        try:
            with open(rest) as file:
                what = file.read()
        except OSError as error:
            what = error.strerror
    if verb not in ("hold", "rubbish", "stutter", "fail", "draw"):
        result(id_, what)


def serve():
    seen, held = [], []
    print("a banner, as many servers print", flush=True)
    for line in sys.stdin:
        message = json.loads(line)
        id_, method, params = message.get("id"), message.get("method"), message.get("params", {})
        if method == "tools/list":
            say(id=id_, result={"tools": TOOLS})
        elif params.get("name") == "seen":
            result(id_, json.dumps(seen))
        elif params.get("name") == "do":
            do(id_, params["arguments"]["what"], held)
        else:
            seen.append(message)
            if method and id_ is not None:
                result(id_, " ".join(["done", *sys.argv[1:]]))


class Talk:
    def __init__(self, process):
        self.process, self._count, self.notes = process, 1000, []

    def send(self, message):
        self.process.stdin.write((message if isinstance(message, str) else json.dumps(message)) + "\n")
        self.process.stdin.flush()

    def receive(self):
        while "method" in (message := json.loads(self.process.stdout.readline())):
            self.notes.append(message)
        return message

    def ask(self, message):
        """The text of the result, or the error's code and text."""
        self.send(message)
        reply = self.receive()
        error = reply.get("error")
        return f"{error['code']} {error['message']}" if error else reply["result"]["content"][0]["text"]

    def call(self, tool, **arguments):
        self._count += 1
        return self.ask(request(self._count, "tools/call", name=tool, arguments=arguments))

    def seen(self):
        return json.loads(self.call("seen"))


if __name__ == "__main__":
    serve()
