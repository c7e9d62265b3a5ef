"""fastmcp's proxy over one connected client: fastmcp_proxy.py URL PORT"""

import sys

import uvloop
from fastmcp import Client
from fastmcp.server import create_proxy


async def main(url, port):
    async with Client(url, mode="legacy") as client:
        await create_proxy(client).run_http_async(
            host="127.0.0.1", port=int(port), show_banner=False, log_level="warning"
        )


uvloop.run(main(*sys.argv[1:]))
