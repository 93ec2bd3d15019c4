"""All that is done with real values at one host or MCP server. In `serve`, only the token worker has a guard."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from enforcer.config.routes import Protect
from enforcer.tokenise import Unprotectable, detectors, messages
from enforcer.tokenise.bodies import TokenisedBody
from enforcer.tokenise.fields import Field
from enforcer.tokenise.resolver import Resolver
from enforcer.tokenise.scopes import Scope
from enforcer.tokenise.tokeniser import Search, Tokeniser
from enforcer.tokenise.vault import Vault
from ingest.tools.call import Effect
from ingest.tools.loose_json import decode, encode

_field = cache(Field)


class Guard(Struct, frozen=True):
    scope: Scope
    vault: Vault
    search: Search
    bodies: dict[int, TokenisedBody]
    """Those that have not ended, by number."""

    def tokeniser(self) -> Tokeniser:
        return Tokeniser(self.vault, self.search)

    def resolver(self) -> Resolver:
        return Resolver(self.vault, self.scope.resolves)

    def tokenise_effects(self, tokeniser: Tokeniser) -> list[Effect]:
        """What must be allowed before the agent gets the latest of what it has rewritten."""
        counts = sorted(tokeniser.take_counts().items())
        return [self.scope.tokenise_effect(kind, count) for kind, count in counts]

    def resolve_effects(self, resolver: Resolver) -> list[Effect]:
        """What must be allowed before its values are sent."""
        self.vault.commit(resolver.used)
        by_kind = defaultdict(list)
        for token, kind in sorted((entry.token.decode(), entry.kind) for entry in resolver.used):
            by_kind[kind].append(token)
        return [self.scope.resolve_effect(kind, tokens) for kind, tokens in by_kind.items()]

    def body(self, number: int, content_type: bytes | None) -> TokenisedBody:
        """One that comes in pieces. Only the first gives its `content_type`."""
        if content_type is not None:
            self.bodies[number] = TokenisedBody(self.tokeniser(), content_type)
        if number not in self.bodies:
            raise Unprotectable("the worker process that had its start has ended")
        return self.bodies[number]

    def from_server(self, message: dict[str, Any], lists_tools: bool) -> list[Effect]:
        messages.tokenise(message, tokeniser := self.tokeniser(), lists_tools)
        return self.tokenise_effects(tokeniser)

    def to_server(self, data: bytes) -> tuple[bytes, list[Effect]]:
        """The same message, in which only the arguments and the resource's URI can differ."""
        resolver, params = self.resolver(), (message := decode(data))["params"]
        if type(params.get("arguments")) is dict:
            params["arguments"] = decode(resolver.json(encode(params["arguments"])))
        if type(params.get("uri")) is str:
            params["uri"] = resolver.url(params["uri"].encode()).decode()
        return encode(message), self.resolve_effects(resolver)


class Protection:
    def __init__(self, tables: Sequence[Protect], state: Path) -> None:
        kinds = (kind for t in tables for kind in (*map(str.upper, t.detect), *dict(t.fields), *dict(t.patterns)))
        self._tables, self.vault = {table.name: table for table in tables}, Vault(state, kinds)
        self._detectors = {table.name: _detectors(table) for table in tables}
        self._bodies: dict[int, TokenisedBody] = {}

    def guard(self, scope: Scope) -> Guard:
        search = Search(
            tuple(_field(*field) for name in scope.sources for field in self._tables[name].fields),
            tuple(dict.fromkeys(one for name in (*scope.sources, *scope.echoes) for one in self._detectors[name])),
            frozenset(scope.sources),
            frozenset(scope.sources or scope.echoes),
        )
        return Guard(scope, self.vault, search, self._bodies)


def _detectors(table: Protect) -> list[detectors.Detector]:
    """A user's own come first, so theirs is the kind of a value that both find."""
    own = [detectors.by_pattern(*pattern) for pattern in table.patterns]
    return own + [detectors.built_in(name, table.phone_region) for name in table.detect]
