"""Requests for a call that another replica holds. They go one hop, to a sealed handle's address."""

import asyncio
from collections.abc import Sequence

from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from adapters.errors import NotRun, UpstreamError
from adapters.http import HttpOrigin
from adapters.jsontext import peek
from adapters.messages import MESSAGE, encode_request
from adapters.settings import ConnectionSettings
from adapters.sse import SseDecoder
from bridge.core.listening import ACKNOWLEDGED, TASK_STATUS
from bridge.core.subscriptions import Listener
from bridge.frontend.relay import Relay, response_headers
from bridge.frontend.reply import Reply
from bridge.protocol.callers import HOP_BY_HOP
from bridge.protocol.errors import Fault, InvalidParams
from bridge.protocol.handles import Handle
from bridge.protocol.requests import LISTEN_FILTER, ListenFilter, Request
from bridge.settings import UpstreamSettings

HOP_HEADER = "Mcp-Bridge-Hop"
_NOT_FORWARDED = HOP_BY_HOP | {"host", "expect", "origin"}


def _owner_is_gone(detail: str) -> Fault:
    return InvalidParams(
        f"The bridge process that held this call {detail}. The call is lost and its outcome is "
        "unknown. Nothing was run again.",
        source="bridge",
        stage="forward",
        outcome="unknown",
    )


class Replicas:
    def __init__(self, own_address: str | None) -> None:
        self._own_address = own_address
        self._origin = HttpOrigin(ConnectionSettings(url=own_address), use_proxy=False)

    async def close(self) -> None:
        await self._origin.close()

    def address_of(self, handle: Handle, http: web.BaseRequest) -> str:
        if handle.address is None:
            raise _owner_is_gone("has restarted, or is a replica without an --advertise-url")
        if handle.address == self._own_address or HOP_HEADER in http.headers:
            raise _owner_is_gone("has restarted or reloaded this upstream")
        return handle.address

    async def _start(
        self, address: str, body: bytes, http: web.BaseRequest, settings: UpstreamSettings
    ) -> Relay:
        """The headers go as they came, so that the owner finds the same caller."""
        headers = CIMultiDict(h for h in http.headers.items() if h[0].lower() not in _NOT_FORWARDED)
        headers.update({HOP_HEADER: "1", "Accept-Encoding": "identity"})
        url = URL(address).with_path(http.path)
        return await Relay.start(
            self._origin, settings, "POST", url, headers, body, follow_redirects=False
        )

    async def forward(
        self, handle: Handle, body: bytes, reply: Reply, settings: UpstreamSettings
    ) -> web.StreamResponse:
        address = self.address_of(handle, reply.http)
        try:
            with await self._start(address, body, reply.http, settings) as relay:
                return await relay.pass_events(reply, response_headers(relay.response))
        except NotRun:
            raise _owner_is_gone("is gone") from None
        except UpstreamError:
            raise _owner_is_gone("stopped answering") from None

    async def follow_tasks(
        self,
        address: str,
        task_ids: Sequence[str],
        listener: Listener,
        request: Request,
        reply: Reply,
        settings: UpstreamSettings,
        acknowledged: asyncio.Event,
    ) -> None:
        """Listen at the owner of some tasks, and pass their notifications on."""
        params = {"notifications": ListenFilter(task_ids=list(task_ids)), "_meta": request.meta}
        body = encode_request(request.id, request.method, params)
        decoder = SseDecoder(2 * settings.max_message_bytes)
        try:
            with await self._start(address, body, reply.http, settings) as relay:
                while chunk := await relay.response.read_chunk():
                    for _, data in decoder.feed(chunk):
                        message = peek(data, MESSAGE)
                        if message and message.method == TASK_STATUS:
                            listener.put(bytes(data))
                        elif message and message.method == ACKNOWLEDGED and message.params:
                            honoured = peek(message.params.get("notifications"), LISTEN_FILTER)
                            listener.honoured.task_ids += honoured.task_ids if honoured else []
                            acknowledged.set()
        finally:
            if acknowledged.is_set():
                listener.end()  # the client listens again, and learns which tasks are left
            acknowledged.set()
