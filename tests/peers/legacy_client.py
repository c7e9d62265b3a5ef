"""A 1.x client that counts twice and answers a question: legacy_client.py sse|http URL"""

import asyncio
import sys

from mcp import ClientSession, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client


async def answer(context, params):
    return types.ElicitResult(action="accept", content={"name": "Grace"})


async def main(transport, url):
    connect = sse_client if transport == "sse" else streamable_http_client
    async with (
        connect(url) as (read, write, *_),
        ClientSession(read, write, elicitation_callback=answer) as session,
    ):
        await session.initialize()
        for tool in ("count", "count", "ask"):
            print((await session.call_tool(tool, {})).content[0].text)


asyncio.run(main(*sys.argv[1:]))
