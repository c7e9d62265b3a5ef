"""Opens sessions to one upstream, and remembers its transport and its era.

Detection starts with `initialize`, never with a modern probe: an unknown method kills some old
servers. A 401 or an outage proves nothing, so neither changes what is remembered.
"""

import asyncio
import re
from collections.abc import Callable
from contextlib import closing
from functools import partial
from time import monotonic
from typing import Any

from adapters.errors import (
    Denied,
    HandshakeFailed,
    Rejected,
    Unreachable,
    UpstreamError,
    UpstreamIsModern,
)
from adapters.http import Headers, HttpOrigin, failure_of
from adapters.http_sse import HttpSseTransport
from adapters.http_transport import EVENT_STREAM
from adapters.jsontext import ANY, Buffer, Members, encode, peek
from adapters.messages import (
    BRIDGE_INFO,
    CLIENT_CAPABILITIES,
    CLIENT_INFO,
    MESSAGE,
    MODERN_VERSION,
    NEWEST_LEGACY_VERSION,
    PROTOCOL_VERSION,
    encode_request,
)
from adapters.session import LegacySession
from adapters.settings import ConnectionSettings
from adapters.sse import SseDecoder
from adapters.stdio import StdioTransport
from adapters.streamable import StreamableTransport
from adapters.transport import Receiver, Transport

MakeTransport = Callable[[Receiver], Transport]

REPROBE_SECONDS = 60
_PROBE_SECONDS = 3
_PLAIN_CAPABILITIES = {"elicitation": {}, "sampling": {}, "roots": {"listChanged": True}}
_MODERN_REFUSAL = re.compile(rb"-3202[012]\b|-32601\b|2026-07-28|io\.modelcontextprotocol/")


class _Mismatch(HandshakeFailed):
    """`initialize` failed in a way that another transport or plainer capabilities may cure."""

    def __init__(self, message: str, *, wrong_transport: bool = False) -> None:
        super().__init__(message)
        self.wrong_transport = wrong_transport


class Dialer:
    def __init__(self, settings: ConnectionSettings) -> None:
        self.settings = settings
        self.origin = HttpOrigin(settings) if settings.url else None
        #: None until a handshake has shown the era.
        self.is_modern: bool | None = None
        self.discover_result: Members = {}
        self._probe_at = 0.0
        self._probed_server = b""
        self._transports: dict[str, MakeTransport] = {}
        if self.origin is None:
            self._transports["stdio"] = partial(StdioTransport, settings=settings)
        else:
            for kind in (StreamableTransport, HttpSseTransport):
                if settings.transport in ("auto", kind.name):
                    self._transports[kind.name] = partial(kind, origin=self.origin)

    @property
    def checks_credentials(self) -> bool:
        """Whether the upstream gets to see, and so to refuse, a caller's headers."""
        return self.origin is not None

    async def close(self) -> None:
        if self.origin is not None:
            await self.origin.close()

    def expect_change(self) -> None:
        """The server may have been replaced: look again at the next handshake."""
        self._probe_at = 0.0
        if self.is_modern:
            self.is_modern = None

    async def open(
        self, session: LegacySession, capabilities: dict[str, Any], client_info: object
    ) -> None:
        """Do the whole handshake, or raise an error that says that nothing ran."""
        try:
            async with asyncio.timeout(self.settings.handshake_timeout):
                await self._try_transports(session, capabilities, client_info)
        except TimeoutError:
            raise HandshakeFailed(
                "the server did not finish the handshake within --handshake-timeout"
            ) from None
        if self.origin is not None and session.version == NEWEST_LEGACY_VERSION:
            await self._probe_if_due(session)
        self.is_modern = False

    async def _try_transports(
        self, session: LegacySession, capabilities: dict[str, Any], client_info: object
    ) -> None:
        # Java servers fail `initialize` on keys that they do not know.
        plain = {name: value for name, value in _PLAIN_CAPABILITIES.items() if name in capabilities}
        failures: dict[str, _Mismatch] = {}
        for name, transport in list(self._transports.items()):
            for declared in [capabilities] if plain == capabilities else [capabilities, plain]:
                try:
                    await self._handshake(session, transport, declared, client_info)
                except _Mismatch as failure:
                    failures[name] = failure
                    await session.close()
                    if failure.wrong_transport:
                        break
                else:
                    self._transports = {name: transport} | self._transports  # first, next time
                    return
        reasons = "; ".join(f"{name}: {failure}" for name, failure in failures.items())
        raise HandshakeFailed(f"no handshake succeeded ({reasons}); check the server's address")

    async def _handshake(
        self, session: LegacySession, transport: MakeTransport, declared: object, client: object
    ) -> None:
        try:
            answer = await session.initialize(transport, declared, client)
            if answer.result is not None:
                await session.establish(answer.result)
                return
            refusal = encode(answer.error)
            failure = _Mismatch(f"the server refused initialize with error {answer.error_code}")
        except (Denied, Unreachable, HandshakeFailed):
            raise
        except Rejected as error:
            if error.status not in (400, 404, 405):
                raise HandshakeFailed(str(error)) from None
            refusal = error.body
            failure = _Mismatch(str(error), wrong_transport=error.status != 400)
        except UpstreamError as error:
            raise _Mismatch(str(error)) from None
        if _MODERN_REFUSAL.search(refusal) and isinstance(session.transport, StreamableTransport):
            await self._probe(session.headers)
        raise failure

    async def _probe_if_due(self, session: LegacySession) -> None:
        """A server of both eras answers `initialize` too. At this revision it survives a probe."""
        server = encode(session.initialize_result.get("serverInfo"))
        due = monotonic() >= self._probe_at or server != self._probed_server
        if due and isinstance(session.transport, StreamableTransport):
            await self._probe(session.headers)
            self._probe_at, self._probed_server = monotonic() + REPROBE_SECONDS, server

    async def _probe(self, forwarded: Headers) -> None:
        """Raise `UpstreamIsModern` if `server/discover` says so."""
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                result = await self.modern_request("server/discover", {}, forwarded)
        except (UpstreamError, TimeoutError):
            return
        versions = peek(result.get("supportedVersions"), ANY)
        if isinstance(versions, list) and MODERN_VERSION in versions:
            self.is_modern, self.discover_result, self._probe_at = True, result, 0.0
            raise UpstreamIsModern("the server speaks 2026-07-28 itself")

    async def modern_request(
        self, method: str, params: dict[str, object], forwarded: Headers
    ) -> Members:
        """The result of a 2026-07-28 request, which is empty if the server gave an error."""
        assert self.origin is not None
        headers = self.origin.headers(forwarded)
        headers.update(modern_headers(method))
        meta = {PROTOCOL_VERSION: MODERN_VERSION, CLIENT_INFO: BRIDGE_INFO, CLIENT_CAPABILITIES: {}}
        body = encode_request(0, method, {**params, "_meta": meta})
        limit = self.settings.max_message_bytes
        response = await self.origin.request("POST", self.origin.url, headers, body)
        with closing(response):
            if response.status != 200:
                raise await failure_of(response)
            if response.media_type != EVENT_STREAM:
                return _result_in(await response.read_body(limit))
            decoder = SseDecoder(limit)
            while chunk := await response.read_chunk():
                for _, data in decoder.feed(chunk):
                    if result := _result_in(data):
                        return result
        return {}


def _result_in(data: Buffer) -> Members:
    message = peek(data, MESSAGE)
    return (message and message.result) or {}


def modern_headers(method: str) -> dict[str, str]:
    return {
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": MODERN_VERSION,
        "Mcp-Method": method,
    }
