"""Ways to answer in a scripted server's place."""

from aiohttp import web

from tests.support.scripted import EVENT_STREAM

METADATA = "/.well-known/oauth-protected-resource"


def once(server, method, respond):
    """Answer the next such request in the server's place."""

    async def intercept(request, message):
        if message.get("method", request.method) != method:
            return None
        server.intercept = None
        return await respond(request, message) if callable(respond) else respond

    server.intercept = intercept


async def stream_of(request, *parts):
    response = web.StreamResponse(headers=EVENT_STREAM)
    await response.prepare(request)
    for part in parts:
        await response.write(part)
    return response


def require_tokens(server, accepted, status=401):
    async def guard(request, message):
        if request.path == f"{METADATA}/mcp":
            return web.json_response(
                {"resource": server.url, "authorization_servers": ["https://as"]}
            )
        if request.headers.get("Authorization", "").removeprefix("Bearer ") in accepted:
            return None
        challenge = (
            f'Bearer scope="a", resource_metadata="http://127.0.0.1:{server.port}{METADATA}/mcp"'
        )
        return web.Response(
            status=status, headers={"WWW-Authenticate": challenge, "Retry-After": "9"}
        )

    server.intercept = guard
