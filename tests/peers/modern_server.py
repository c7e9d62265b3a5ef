"""What `sdk_server.py` becomes on the 2.x SDK: modern_server.py PORT"""

import sys
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from pydantic import BaseModel

app = MCPServer("modern")


class Name(BaseModel):
    name: str


def ask_name() -> Elicit[Name]:
    return Elicit("?", Name)


@app.tool()
def echo(text: str) -> str:
    return text


@app.tool()
def ask(answer: Annotated[Name, Resolve(ask_name)]) -> str:
    return answer.name


@app.tool()
async def change(ctx: Context) -> str:
    await ctx.notify_tools_changed()
    return "changed"


uvicorn.run(app.streamable_http_app(), host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
