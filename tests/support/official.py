"""The official Python client, and one tour of features for each real server."""

from mcp import Client, types


async def _elicit(context, params):
    return types.ElicitResult(action="accept", content={"name": "Ada"})


async def _sample(context, params):
    content = types.TextContent(type="text", text="sampled")
    return types.CreateMessageResult(role="assistant", model="test", content=content)


async def _roots(context):
    return types.ListRootsResult(roots=[types.Root(uri="file:///project")])


def official_client(url, **options):
    return Client(
        url,
        mode="2026-07-28",
        elicitation_callback=_elicit,
        sampling_callback=_sample,
        list_roots_callback=_roots,
        **options,
    )


def sdk_plan(version):
    """Each tool with its arguments and a part of the text that it must return."""
    calls = {
        "echo": ({"text": "héllo"}, "héllo"),
        "work": ({}, "done"),
        "sample": ({}, "sampled"),
        "roots": ({}, "file:///project"),
        "change": ({}, "changed"),
    }
    if version == "1.30.0":  # 1.9.4 predates elicitation
        calls["ask"] = ({}, "Ada")
    return "note://today", calls


EVERYTHING_PLAN = (
    "demo://resource/static/document/features.md",
    {
        "echo": ({"message": "héllo"}, "héllo"),
        "trigger-long-running-operation": ({"duration": 1, "steps": 2}, "completed"),
        "trigger-elicitation-request": ({}, "Ada"),
        "trigger-sampling-request": ({"prompt": "hi"}, "sampled"),
        "get-roots-list": ({}, "file:///project"),
        "toggle-subscriber-updates": ({}, "Started"),
    },
)


async def python_tour(url, plan):
    uri, calls = plan
    seen = {"results": {}, "progress": 0}

    async def on_progress(*_):
        seen["progress"] += 1

    async with official_client(url) as client:
        seen["tools"] = [tool.name for tool in (await client.list_tools()).tools]
        async with client.listen(resource_subscriptions=[uri]) as subscription:
            for name, (arguments, _) in calls.items():
                result = await client.call_tool(name, arguments, progress_callback=on_progress)
                seen["results"][name] = " ".join(block.text for block in result.content)
            seen["updated"] = (await anext(aiter(subscription))).uri
    return seen


def check_tour(seen, plan):
    uri, calls = plan
    assert set(calls) <= set(seen["tools"])
    for name, (_, expected) in calls.items():
        assert expected in seen["results"][name]
    assert seen["progress"] >= 1
    assert seen["updated"] == uri
