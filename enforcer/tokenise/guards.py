"""What the `[protect]` tables ask for at one host or MCP server, and the requests that this raises."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from enforcer.config.routes import Destination, Places, Protect
from enforcer.http.targets import Origin
from enforcer.tokenise import detectors, messages
from enforcer.tokenise.fields import Field
from enforcer.tokenise.resolver import Resolver
from enforcer.tokenise.tokeniser import Search, Tokeniser
from enforcer.tokenise.vault import Vault
from ingest.inputs import resolve_inputs, tokenise_inputs
from ingest.tools.call import Effect
from ingest.tools.loose_json import decode, encode
from ingest.vocabulary import RESOLVE, TOKENISE

_MAX_TOKENS_LOGGED = 100
_field = cache(Field)


class Guard(Struct, frozen=True):
    place: str
    vault: Vault
    search: Search
    resolves: dict[str, frozenset[str]]
    """By kind, the tables that resolve it here."""
    names_port: bool
    """Whether each of those gives the port, and so may be taken to allow plain HTTP."""

    def tokeniser(self) -> Tokeniser:
        return Tokeniser(self.vault, self.search)

    def resolver(self) -> Resolver:
        return Resolver(self.vault, self.resolves)

    def tokenise_effects(self, tokeniser: Tokeniser) -> list[Effect]:
        """What must be allowed before the agent gets the latest of what it has rewritten."""
        counts = sorted(tokeniser.take_counts().items())
        return [self._tokenise(kind, count) for kind, count in counts]

    def resolve_effects(self, resolver: Resolver) -> list[Effect]:
        """What must be allowed before its values are sent."""
        self.vault.commit(resolver.used)
        by_kind = defaultdict(list)
        for token, kind in sorted((entry.token.decode(), entry.kind) for entry in resolver.used):
            by_kind[kind].append(token)
        return [self._resolve(kind, tokens) for kind, tokens in by_kind.items()]

    def _tokenise(self, kind: str, count: int) -> Effect:
        return Effect(TOKENISE, tokenise_inputs(source=self.place, kind=kind, count=count))

    def _resolve(self, kind: str, tokens: list[str]) -> Effect:
        listed = tokens[:_MAX_TOKENS_LOGGED]
        return Effect(RESOLVE, resolve_inputs(destination=self.place, kind=kind, count=len(tokens), tokens=listed))

    def refusal(self, is_reply: bool, error: Exception) -> tuple[Effect, str]:
        """What to log, and to say."""
        if is_reply:
            why = f"The reply is withheld: `[protect]` cannot tokenise it, since {error}"
            return self._tokenise("", 0), why
        return self._resolve("", []), f"The request is not sent: `[protect]` cannot resolve its tokens, since {error}"

    def from_server(self, message: dict[str, Any], lists_tools: bool) -> list[Effect]:
        messages.tokenise(message, tokeniser := self.tokeniser(), lists_tools)
        return self.tokenise_effects(tokeniser)

    def to_server(self, message: dict[str, Any]) -> tuple[dict[str, Any], list[Effect]]:
        """A copy, in which only the arguments and the resource's URI can differ."""
        resolver, params = self.resolver(), dict(message["params"])
        if type(params.get("arguments")) is dict:
            params["arguments"] = decode(resolver.json(encode(params["arguments"])))
        if type(params.get("uri")) is str:
            params["uri"] = resolver.url(params["uri"].encode()).decode()
        return message | {"params": params}, self.resolve_effects(resolver)


def _may_reach(place: Destination, path: str) -> bool:
    """Servers take many spellings of a path for one."""
    loose = re.sub("(?:/|%2f|%5c|\\\\)+", "/", re.sub(";[^/]*", "", path.lower())).rstrip("/")
    lower = Destination(place.host, place.ports, place.path.lower())
    return place.has_path(path) or lower.has_path(loose) or f"{loose}.".startswith(f"{lower.path}.")


class Protection:
    def __init__(self, tables: Sequence[Protect], state: Path) -> None:
        kinds = (kind for t in tables for kind in (*map(str.upper, t.detect), *dict(t.fields), *dict(t.patterns)))
        self._tables, self.vault = tables, Vault(state, kinds)
        self._hosts = lru_cache(1024)(self._hosts_at)
        for table in tables:
            _detectors(table)  # So that no request waits for their import.

    def _hosts_at(self, origin: Origin) -> frozenset[Destination]:
        places = (place for table in self._tables for place in (table.sources, *table.resolve.values()))
        return frozenset(host for place in places for host in place.hosts if host.has_origin(*origin))

    def guard(
        self, server: str | None, origin: Origin | None = None, path: str = "", listed: Sequence[Destination] = ()
    ) -> Guard | None:
        """A host that is sent real values on any path may echo them on any other, so all its replies are tokenised.

        `listed` has a remote server's own destinations.
        """
        hosts = self._hosts(origin) if origin else frozenset()
        if not (hosts or server):
            return None

        def has(places: Places, test: Callable[[Destination], bool]) -> bool:
            return server in places.servers or any(map(test, hosts.intersection(places.hosts)))

        sources = [table for table in self._tables if has(table.sources, lambda host: _may_reach(host, path))]
        echoes = [table for table in self._tables if any(has(places, bool) for places in table.resolve.values())]
        if not (sources or echoes):
            return None
        resolves, names_port = defaultdict[str, frozenset[str]](frozenset), True
        for table in echoes:
            for kind, places in table.resolve.items():
                if has(places, lambda host: host.has_path(path)):
                    resolves[kind] |= {table.name}
                    named = [host for host in hosts.intersection(places.hosts) if host.has_path(path)]
                    named += [
                        host for host in listed if server in places.servers and origin and host.has_origin(*origin)
                    ]
                    names_port &= any(len(host.ports) == 1 for host in named)
        search = Search(
            tuple(_field(*field) for table in sources for field in table.fields),
            tuple(dict.fromkeys(detector for table in (*sources, *echoes) for detector in _detectors(table))),
            frozenset(table.name for table in sources),
            frozenset(table.name for table in sources or echoes),
        )
        place = origin.host_and_port(80 if origin.port == 80 else 443) if origin and not server else f"mcp:{server}"
        return Guard(place, self.vault, search, dict(resolves), names_port)


def _detectors(table: Protect) -> list[detectors.Detector]:
    """A user's own come first, so theirs is the kind of a value that both find."""
    own = [detectors.by_pattern(*pattern) for pattern in table.patterns]
    return own + [detectors.built_in(name, table.phone_region) for name in table.detect]
