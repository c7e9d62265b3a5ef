"""Envelopes change between the eras. Payloads do not."""

import json

import pytest

from tests.support.client import META, TASKS, VERSION
from tests.support.scripted import RpcError, text

SERVER_INFO = {META + "serverInfo": {"name": "scripted", "version": "1.2"}}
ODDITIES = [
    b"9223372036854775807123456789",
    b"0.1234567890123456789",
    b"1e400",
    b"-0.0",
    rb'"\ud83d"',
    rb'"\\ud83d \udc00 \ud83d\ude00"',
    '"\u2028 \u2029 \u0085 \x7f"'.encode(),
    rb'{"\ud800":null,"deep":[{"unknown":null}]}',
]


async def test_discover_is_true_to_the_upstream(client):
    assert (await client.request("server/discover")).result == {
        "resultType": "complete",
        "supportedVersions": [VERSION],
        "capabilities": {
            "tools": {"listChanged": True},
            "prompts": {"listChanged": True},
            "resources": {"listChanged": True, "subscribe": True},
            "completions": {},
            "logging": {},
            "extensions": {META + "tasks": {}},
        },
        "instructions": "Be kind.",
        "ttlMs": 0,
        "cacheScope": "private",
        "_meta": SERVER_INFO,
    }


@pytest.mark.parametrize(
    "method", ["tools/list", "prompts/list", "resources/list", "resources/templates/list"]
)
async def test_lists_gain_cache_fields_and_keep_their_cursors(method, server, run_bridge):
    @server.method(method)
    async def page(ctx):
        return {"nextCursor": ctx.params["cursor"] + "+", "unknown": None}

    client = (await run_bridge(server.url, list_ttl=1.5)).client
    assert (await client.request(method, {"cursor": "a"})).result == {
        "nextCursor": "a+",
        "unknown": None,
        "resultType": "complete",
        "ttlMs": 1500,
        "cacheScope": "private",
        "_meta": SERVER_INFO,
    }


async def test_odd_values_pass_exactly_in_both_directions(server, client):
    odd = b"[" + b",".join(ODDITIES) + b"]"

    @server.tool
    async def mirror(ctx):
        return b'{"content":[],"structuredContent":%s,"\\udc00":1}' % odd

    body, headers = client.build("tools/call", {"name": "mirror", "arguments": {"odd": "HERE"}})
    response = await client.post(body.replace(b'"HERE"', odd), headers)
    assert odd in server.seen("tools/call")[0].body
    assert odd in response.body
    assert response.result["\udc00"] == 1


async def test_pretty_printed_json_fits_an_event(scripted, run_bridge):
    server = await scripted(json_replies=True)

    @server.tool
    async def pretty(ctx):
        ctx.progress(1)
        return json.dumps(text("a\nb"), indent=2).replace("\n", "\r\n").encode()

    response = await (await run_bridge(server.url)).client.call("pretty", meta={"progressToken": 1})
    assert (len(response.notifications), response.text) == (1, "a\nb")


async def test_per_hop_metadata_stays_on_its_hop(server, client):
    @server.tool
    async def tagged(ctx):
        return text(
            "", _meta={"com.example/b": 2, META + "serverInfo": "fake", META + "subscriptionId": 1}
        )

    meta = {"com.example/a": 1, META + "clientInfo": {"name": "app", "version": "3"}}
    client = client.but(capabilities={})
    response = await client.call("tagged", retry={"task": {"ttl": 1}, "extra": 1}, meta=meta)
    assert response.result["_meta"] == {"com.example/b": 2, **SERVER_INFO}
    (sent,) = server.seen("tools/call")
    assert sent.message["params"] == {
        "name": "tagged",
        "arguments": {},
        "extra": 1,
        "_meta": {"com.example/a": 1},
    }
    assert sent.headers["MCP-Protocol-Version"] == "2025-11-25"
    assert server.seen("initialize")[-1].message["params"]["clientInfo"] == {
        "name": "app",
        "version": "3",
    }


async def test_only_declared_capabilities_go_upstream(server, client):
    await client.but(capabilities={**TASKS, "sampling": None, "tasks": {}}).call("echo")
    assert server.session.capabilities == {
        "elicitation": {"form": {}, "url": {}},
        "roots": {"listChanged": True},
    }


@pytest.mark.parametrize(
    ("legacy", "message", "modern", "status"),
    [
        (-32002, "Gone", -32602, 200),
        (0, "Unknown resource: a:b", -32602, 200),
        (-32603, "Resource a:b not found", -32602, 200),
        (-32603, "Disk on fire", -32603, 200),
        (-32601, "Method not found", -32601, 404),
        (-32021, "A code that now means something else", -32603, 200),
        (-32042, "No pages named", -32603, 200),
        (7, "The application's own", 7, 200),
    ],
)
async def test_error_codes(legacy, message, modern, status, streamable, run_bridge):
    @streamable.method("resources/read")
    async def read(ctx):
        raise RpcError(legacy, message, data={"why": None})

    client = (await run_bridge(streamable.url)).client
    response = await client.request("resources/read", {"uri": "a:b"})
    assert (response.status, response.error["code"], response.error["message"]) == (
        status,
        modern,
        message,
    )
    assert b'"why": null' in response.body or b'"why":null' in response.body


async def test_pythons_way_of_saying_no_such_method(server, client):
    del server.capabilities["prompts"]

    @server.method("prompts/list")
    async def unknown(ctx):
        raise RpcError(-32602, "Invalid request parameters")

    assert (await client.request("prompts/list")).error["code"] == -32601


async def test_trace_context_travels_in_headers_and_meta(server, client):
    parent = "00-" + "a" * 32 + "-" + "b" * 16 + "-01"
    context = {"traceparent": parent, "tracestate": "k=v"}
    await client.call("echo", headers=context)
    await client.call("echo", meta=context)
    await client.call("echo", meta={"traceparent": parent + "\r\nX-Evil: 1"})
    from_headers, from_meta, hostile = server.seen("tools/call")
    for sent in (from_headers, from_meta):
        assert context.items() <= dict(sent.headers).items()
        assert context.items() <= sent.message["params"]["_meta"].items()
    assert not {"traceparent", "X-Evil"} & set(hostile.headers)
    assert len(server.sessions) == 1


async def test_configuration_makes_a_parameter_routable(server, run_bridge, logs):
    properties = {"to": {"properties": {"region": {"type": "string"}}}, "ratio": {"type": "number"}}
    server.definitions["echo"]["inputSchema"] = {"type": "object", "properties": properties}
    wanted = {"echo": {"to.region": "Region", "ratio": "Ratio", "absent": "Absent"}}
    client = (await run_bridge(server.url, header_param=wanted)).client

    listed = (await client.request("tools/list")).result["tools"][0]["inputSchema"]["properties"]
    assert listed["to"]["properties"]["region"] == {"type": "string", "x-mcp-header": "Region"}
    assert listed["ratio"] == {"type": "number"}
    assert sum(entry["event"] == "header_param left out" for entry in logs) == 2
    arguments = {"to": {"region": "eu"}}
    assert (await client.call("echo", arguments)).error["code"] == -32020
    assert (await client.call("echo", arguments, headers={"Mcp-Param-Region": "eu"})).status == 200
