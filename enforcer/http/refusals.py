"""The replies that the gateway makes itself."""

from http import HTTPStatus

from ingest.text import printable

MARKER = b"x-strands-box-egress"


class Refusal(Exception):
    """The request goes no further, and the client is told why."""

    def __init__(self, status: int, text: str, *headers: tuple[bytes, bytes]) -> None:
        super().__init__(text)
        self.status, self.text, self.headers = status, text, headers

    def content(self) -> tuple[bytes, bytes]:
        """Its type, and the body."""
        return b"text/plain; charset=utf-8", printable(self.text).encode(errors="replace") + b"\n"

    def reply(self, *, with_body: bool = True) -> bytes:
        kind, body = self.content()
        headers = [
            *self.headers,
            *([(MARKER, b"refused")] if self.status == 403 else []),
            (b"Content-Type", kind),
            (b"X-Content-Type-Options", b"nosniff"),
            (b"Content-Length", b"%d" % len(body)),
            (b"Connection", b"close"),
        ]
        start = f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}\r\n".encode()
        return start + b"".join(b"%s: %s\r\n" % pair for pair in headers) + b"\r\n" + (body if with_body else b"")


class Malformed(ValueError):
    """The other end has broken HTTP's rules. Whose fault that is depends on who reads it."""

    def __init__(self, why: str, status: int = 400) -> None:
        super().__init__(why)
        self.status = status


class Blocked(Exception):
    """A request that the gateway refuses whatever the policy says. Its text starts with Box's words for that."""
