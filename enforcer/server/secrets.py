"""`serve`'s tokens, and the masking that keeps them and the gateway's secrets out of the log."""

import os
import secrets
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from enforcer.base.paths import APPROVER_TOKEN, APPROVER_TOKEN_VARIABLE, TOKEN, TOKEN_VARIABLE
from ingest.errors import InputError, StateError
from ingest.log.row import json_text
from ingest.log.state import private_file
from ingest.secrets import MASK
from ingest.text import unescape

MIN_SECRET_CHARS = 16
"""A shorter one could be an ordinary word, and masking that would change what the rules are asked."""

T = TypeVar("T", bound=msgspec.Struct)


class Tokens(NamedTuple):
    agent: str
    approver: str


def take_token_variables() -> Tokens:
    """They leave the environment, so that no provider and no child process finds them there."""
    return Tokens(*(os.environ.pop(name, "").strip() for name in (TOKEN_VARIABLE, APPROVER_TOKEN_VARIABLE)))


def _token(token: str, origin: str, path: Path, needed: bool) -> str:
    if not token and (needed or path.exists()):
        origin = str(path)
        try:
            with open(private_file(path), "r+", encoding="ascii", errors="replace") as file:
                if not (token := file.read().strip()):
                    token = secrets.token_urlsafe(32)
                    file.write(token)
        except OSError as error:
            raise StateError(f"cannot use {origin}: {error.strerror}") from None
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"the token in {origin} must be printable ASCII")
    return token


def http_tokens(given: Tokens, state: Path, listens: bool, is_proxy: bool) -> Tokens:
    """Those from the environment, or else the state directory's, where new ones are written if they are needed."""
    agent = _token(given.agent, TOKEN_VARIABLE, state / TOKEN, listens or is_proxy)
    approver = _token(given.approver, APPROVER_TOKEN_VARIABLE, state / APPROVER_TOKEN, listens)
    if approver and approver == agent:
        raise InputError(f"{APPROVER_TOKEN_VARIABLE} must differ from the agent's token, or an agent could approve")
    return Tokens(agent, approver)


class Masker:
    def __init__(self, known: list[str]) -> None:
        self.secrets = [secret for secret in known if len(secret) >= MIN_SECRET_CHARS]
        self._encoded = [json_text(secret)[1:-1].encode() for secret in self.secrets]

    def text(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, MASK)
            if "\\" in text and secret in unescape(text):
                return MASK
        return text

    def may_be_in(self, raw: bytes) -> bool:
        """Whether some JSON may hold a secret. An escape, JSON's or Cedar's, could hide one."""
        return bool(self._encoded) and (b"\\" in raw or any(map(raw.__contains__, self._encoded)))

    def message(self, message: T, raw: bytes) -> T:
        """`message`, which was decoded from `raw`, with every secret in it masked."""
        return type(message)(*map(self.data, msgspec.structs.astuple(message))) if self.may_be_in(raw) else message

    def data(self, data: Any) -> Any:
        if not self.secrets:
            return data
        if isinstance(data, dict):
            return {self.text(name): self.data(item) for name, item in data.items()}
        if isinstance(data, list):
            return [self.data(item) for item in data]
        return self.text(data) if isinstance(data, str) else data
