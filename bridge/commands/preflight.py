"""What one server is, and what the bridge would do for it. Only lists are requested."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, Literal

from msgspec import Raw, Struct
from msgspec.json import Decoder

from adapters.dialer import Dialer
from adapters.errors import Denied, UpstreamError, UpstreamIsModern
from adapters.jsontext import ANY, MEMBERS, TEXT, Members, peek
from adapters.messages import BRIDGE_INFO, MODERN_VERSION, SERVER_INFO, Message
from adapters.session import LegacySession
from bridge.protocol.capabilities import runs_tools_as_tasks
from bridge.protocol.tools import read_page
from bridge.settings import UpstreamSettings

Ask = Callable[[str, dict[str, object]], Awaitable[Members]]

# Servers list more tools for a client that can be asked.
_CAPABILITIES: dict[str, Any] = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {},
    "roots": {},
}
_LISTS = {
    "tools": ("tools", "tools/list"),
    "prompts": ("prompts", "prompts/list"),
    "resources": ("resources", "resources/list"),
    "resourceTemplates": ("resources", "resources/templates/list"),
}
_MAX_PAGES = 1000
_ITEMS = Decoder(list[Raw])


class Report(Struct, kw_only=True):
    name: str
    status: Literal["ok", "unauthorized", "failed"] = "ok"
    transport: str | None = None
    revision: str | None = None
    server: str | None = None
    capabilities: list[str] = []
    counts: dict[str, int] = {}
    auth: Literal["none", "configured", "required"] | None = None
    challenge: str | None = None
    handshake_ms: float | None = None
    latency_ms: float | None = None
    needs_bridge: bool | None = None
    translated: list[str] = []
    limitations: list[str] = []
    problem: str | None = None


class _Bystander:
    """A session's owner that has no client to ask."""

    session: LegacySession

    def on_message(self, message: Message, context: object) -> None:
        if message.id:
            self.session.refuse(message.id, "This is a preflight check.")

    def on_gap(self) -> None: ...

    def on_denied(self, error: Denied) -> None: ...

    def on_end(self) -> None: ...


async def inspect_server(name: str, settings: UpstreamSettings) -> Report:
    report, dialer, owner = Report(name=name), Dialer(settings), _Bystander()
    session = owner.session = LegacySession(settings, owner, ())
    try:
        await _inspect(report, dialer, session, settings)
        report.auth = "configured" if settings.header or settings.client_cert else "none"
    except Denied as error:
        report.status, report.auth = "unauthorized", "required"
        report.challenge = dict(error.headers).get("WWW-Authenticate")
        report.problem = f"{error}; give a credential with --header to check the rest"
    except UpstreamError as error:
        report.status, report.problem = "failed", str(error)
    except TimeoutError:
        report.status, report.problem = "failed", "a list took longer than --handshake-timeout"
    finally:
        await session.close()
        await dialer.close()
    return report


async def _inspect(
    report: Report, dialer: Dialer, session: LegacySession, settings: UpstreamSettings
) -> None:
    async def ask_legacy(method: str, params: dict[str, object]) -> Members:
        return (await session.request(method, params)).result or {}

    async def ask_modern(method: str, params: dict[str, object]) -> Members:
        async with asyncio.timeout(settings.handshake_timeout):
            return await dialer.modern_request(method, params, ())

    started = monotonic()
    try:
        await dialer.open(session, _CAPABILITIES, BRIDGE_INFO)
        ask, greeting = ask_legacy, session.initialize_result
        report.revision, server = session.version, greeting.get("serverInfo")
    except UpstreamIsModern:
        ask, greeting = ask_modern, dialer.discover_result
        report.revision = MODERN_VERSION
        server = (peek(greeting.get("_meta"), MEMBERS) or {}).get(SERVER_INFO)
    report.handshake_ms = _milliseconds_since(started)
    report.transport, report.needs_bridge = session.transport.name, not dialer.is_modern
    identity = peek(server, MEMBERS) or {}
    report.server = " ".join(peek(identity.get(key), TEXT) or "" for key in ("name", "version"))
    declared = peek(greeting.get("capabilities"), MEMBERS) or {}
    report.capabilities = [name for name, value in declared.items() if peek(value, ANY) is not None]
    await _count(report, ask, settings, runs_tools_as_tasks(session.capabilities))
    started = monotonic()
    await ask("server/discover" if dialer.is_modern else "ping", {})
    report.latency_ms = _milliseconds_since(started)
    if not dialer.is_modern:
        _describe_translation(report, session, settings)


def _milliseconds_since(started: float) -> float:
    return round((monotonic() - started) * 1000, 1)


async def _count(report: Report, ask: Ask, settings: UpstreamSettings, has_tasks: bool) -> None:
    unseen = set(settings.header_param)
    for field, (capability, method) in _LISTS.items():
        params: dict[str, object] = {}
        for _ in range(_MAX_PAGES if capability in report.capabilities else 0):
            result = await ask(method, params)
            if (items := peek(result.get(field), _ITEMS)) is not None:
                report.counts[field] = report.counts.get(field, 0) + len(items)
            if page := read_page(result.get("tools"), settings.header_param):
                unseen -= page.facts.keys()
                report.limitations += [f"header_param {problem}" for problem in page.problems]
                report.limitations += [
                    f"the tool {tool}, for clients without the Tasks extension"
                    for tool, facts in page.facts.items()
                    if facts.needs_task and has_tasks
                ]
            if not (cursor := peek(result.get("nextCursor"), TEXT)):
                break
            params = {"cursor": cursor}
    report.limitations += [f"header_param {tool}: there is no such tool" for tool in sorted(unseen)]


def _describe_translation(
    report: Report, session: LegacySession, settings: UpstreamSettings
) -> None:
    transport, capabilities = session.transport, session.capabilities
    does, fails = report.translated.append, report.limitations.append
    if transport.has_state:
        does("sessions, pooled for each caller; questions become input_required results")
    else:
        fails("questions and cancellation: the server keeps no session to deliver them to")
    notifies = any(
        each.get("listChanged") or each.get("subscribe") for each in capabilities.values()
    )
    if notifies and transport.has_standing_stream:
        does("change notifications become subscriptions/listen streams")
    elif not transport.has_standing_stream:
        fails("notifications and questions outside a call's reply: the server has no GET stream")
    if "tools" in capabilities and settings.task_after:
        does(f"tool calls that run over {settings.task_after:g} s become tasks")
    if runs_tools_as_tasks(capabilities):
        does("2025-11-25 tasks become the Tasks extension")
    if transport.session_id and session.version <= "2025-03-26" and not settings.delete_sessions:
        fails("closing sessions: DELETE is unsafe at this revision (see --delete-sessions)")
