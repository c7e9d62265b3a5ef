"""The demo's legacy server: HTTP+SSE, with one tool that asks the user during its call."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from adapters.background import Background

Json = dict[str, Any]

_NAME_SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
_RESULTS: dict[str, Json] = {
    "ping": {},
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "demo", "version": "1"},
    },
    "tools/list": {
        "tools": [
            {"name": "greet", "description": "Greets you.", "inputSchema": {"type": "object"}}
        ]
    },
}


class _Session:
    def __init__(self) -> None:
        self.outgoing: asyncio.Queue[Json] = asyncio.Queue()
        self.answers: dict[int, asyncio.Future[Json]] = {}
        self.greetings = 0

    async def receive(self, message: Json) -> None:
        method = message.get("method")
        if method is None:
            self.answers[message["id"]].set_result(message.get("result", {}))
        elif method == "tools/call" and message["params"]["name"] == "greet":
            self.outgoing.put_nowait({"id": message["id"], "result": await self._greet()})
        elif method in _RESULTS:
            self.outgoing.put_nowait({"id": message["id"], "result": _RESULTS[method]})
        elif "id" in message:
            error = {"code": -32601, "message": "The demo has only the tool greet."}
            self.outgoing.put_nowait({"id": message["id"], "error": error})

    async def _greet(self) -> Json:
        self.greetings += 1
        run = self.greetings
        self.answers[run] = asyncio.Future()
        params = {"message": "What is your name?", "requestedSchema": _NAME_SCHEMA}
        self.outgoing.put_nowait({"id": run, "method": "elicitation/create", "params": params})
        name = (await self.answers[run]).get("content", {}).get("name", "stranger")
        del self.answers[run]
        return {
            "content": [{"type": "text", "text": f"Hello, {name}! (run {run} of this session)"}]
        }


@asynccontextmanager
async def demo_server() -> AsyncIterator[str]:
    sessions: dict[str, _Session] = {}
    handlers = Background()

    async def stream(request: web.Request) -> web.StreamResponse:
        key = secrets.token_hex(16)
        session = sessions[key] = _Session()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await response.prepare(request)
            await response.write(f"event: endpoint\ndata: /messages/{key}\n\n".encode())
            while True:
                message = json.dumps({"jsonrpc": "2.0", **await session.outgoing.get()})
                await response.write(f"event: message\ndata: {message}\n\n".encode())
        finally:
            del sessions[key]

    async def post(request: web.Request) -> web.Response:
        if (session := sessions.get(request.match_info["key"])) is None:
            return web.Response(status=404)
        handlers.spawn(session.receive(await request.json()))
        return web.Response(status=202)

    app = web.Application()
    app.add_routes([web.get("/sse", stream), web.post("/messages/{key}", post)])
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/sse"
    finally:
        await runner.cleanup()
        await handlers.close()
