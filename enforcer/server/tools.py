"""Tool calls in `serve`: from frameworks, from harnesses' hooks, and from the MCP broker."""

import asyncio
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import structs

from enforcer.base.types import Decision, OutcomeError
from enforcer.decision.calls import Calls
from enforcer.decision.event_loop import awaited
from enforcer.decision.holds import begin
from enforcer.hooks import payloads
from enforcer.hooks.client import LONGEST
from enforcer.ipc.messages import Handover, Watch
from enforcer.server.handovers import Denied
from enforcer.server.threads import in_thread
from ingest.errors import InputError
from ingest.event import Channel
from ingest.links import RecentLinks
from ingest.text import printable
from ingest.tools import table
from ingest.tools.call import Effect, Ending, NotUnderstood, ToolCall
from ingest.tools.machine import AgentMachine
from ingest.tools.mappers import Mapper

if TYPE_CHECKING:
    from enforcer.tokenise.guards import Protection

CANARY_GATE = "enforcement:canary"


class Tools:
    """`inside` is the session of the run whose sandbox is asking, if one is."""

    def __init__(self, calls: Calls, protection: "Protection | None") -> None:
        self.calls, self._masker, self._protection = calls, calls.service.masker, protection
        self._links = RecentLinks(())

    def watch(self, watches: Iterable[Watch]) -> None:
        """From now on, look for links with the names of these paths."""
        self._links = RecentLinks(watches)

    async def _decide(
        self, call: ToolCall, machine: AgentMachine, channel: Channel, inside: str | None, owner: str, id_: str | None
    ) -> Decision:
        effects: list[Effect] | NotUnderstood
        if inside:  # Its effects are decided as they happen, and what it says of a schema cannot be trusted.
            call = ToolCall(call.tool, call.arguments, inside)
        if table.mapper_of(call):  # That looks at files, which may be slow.
            effects = await in_thread(lambda: table.effects(call, machine))
        else:
            effects = table.effects(call, machine)
        return await awaited(begin(self.calls.decide(call, effects, channel, inside or owner, id_)))

    async def decide(self, call: ToolCall, inside: str | None) -> Decision:
        machine = AgentMachine.here(call.cwd).with_links(self._links, None if inside else call.cwd)
        return await self._decide(call, machine, "api", inside, "", None)

    def report(self, id_: str, ending: Ending, inside: str | None) -> None:
        self.calls.report(inside or "", id_, ending)

    async def hook(self, line: bytes, inside: str | None) -> bytes:
        """The reply to the hook's client: `allow`, or else `deny` and why."""
        try:
            async with asyncio.timeout(LONGEST):
                reason = await self._hook(payloads.read(line, self._masker.known), inside)
        except TimeoutError:
            reason = "denied because it has waited for as long as a hook can"
        except (InputError, OutcomeError) as error:
            reason = self._masker.known(str(error))
        return b"deny %b\n" % printable(reason).encode(errors="replace") if reason else b"allow\n"

    async def _hook(self, hook: payloads.Hook, inside: str | None) -> str:
        call, owner = hook.call, f"hook {hook.call.session}"
        if call.tool == payloads.CANARY:
            why = "The hook works. This call is always denied"
            return self.calls.refuse(table.plain_call(call), inside or call.session, "hook", CANARY_GATE, why).reason
        machine = structs.replace(
            AgentMachine.here(hook.workspace or call.cwd), search_path=hook.search_path or os.defpath
        )
        machine = machine.with_links(self._links, None if inside else call.cwd)
        if hook.attached:  # Inside a run, a prompt's files are decided as they are opened.
            return "" if inside else await self._prompt(hook.attached, call, machine, owner)
        # After a restart, a call that has been made is not known here. It is decided again, so that no taint is lost.
        if not (hook.ending and self.calls.is_open(inside or owner, hook.id)) and not (
            decision := await self._decide(call, machine, "hook", inside, owner, hook.id)
        ):
            return decision.reason
        if hook.ending:
            self.calls.report(inside or owner, hook.id, hook.ending)
        return ""

    async def _prompt(self, attached: Mapper, prompt: ToolCall, machine: AgentMachine, owner: str) -> str:
        """Only the files that it brings in are decided and recorded, and never its text."""
        if not (effects := await in_thread(lambda: table.mapped(attached, prompt, machine))):
            return ""
        call = ToolCall(prompt.tool, session=prompt.session)
        if not (decision := await awaited(begin(self.calls.decide(call, effects, "hook", owner)))):
            return decision.reason
        self.calls.report(owner, decision.request_id, Ending("result"))
        return ""

    async def broker(self, handover: Handover, descriptors: list[int], denied: Denied) -> None:
        from enforcer.mcp.catalog import Catalog
        from enforcer.mcp.conversation import Conversation, Peer
        from enforcer.mcp.stdio import relay

        guard = self._protection.guard(handover.server) if self._protection else None
        peer = Peer(handover.server, handover.timeout, False, self.calls, handover.session, denied, guard)
        await relay(Conversation(peer, Catalog()), descriptors)
