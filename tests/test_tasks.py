import asyncio
import json

import pytest

from tests.support.client import ASKABLE, TASKS, accept, bearer, eventually
from tests.support.intercepts import once
from tests.support.scripted import RpcError, text

AS_TASK = {"execution": {"taskSupport": "required"}}


@pytest.fixture
async def client(server, run_bridge):
    return (await run_bridge(server.url, task_after=0.05)).client.but(capabilities=TASKS)


async def test_only_a_slow_call_of_a_declaring_client_becomes_a_task(server, client, run_bridge):
    assert (await client.but(capabilities=ASKABLE).call("sleep", {"seconds": 0.15})).text == "awake"
    never = (await run_bridge(server.url, task_after=0)).client.but(capabilities=TASKS)
    assert (await never.call("sleep", {"seconds": 0.15})).text == "awake"

    created = (await client.call("sleep", {"seconds": 0.4})).result
    assert (created["resultType"], created["status"]) == ("task", "working")
    assert (await client.task("get", created["taskId"])).result["statusMessage"] == "dozing"
    finished = await client.task_in("completed", created["taskId"])
    assert finished["result"]["content"] == text("awake")["content"]
    assert finished["ttlMs"] >= created["ttlMs"] >= 3_600_000
    assert not server.seen("notifications/cancelled")


async def test_a_slow_handshake_becomes_a_task_too(server, client):
    async def dawdle(request, message):
        await asyncio.sleep(0.2)

    once(server, "initialize", dawdle)
    task_id = (await client.call("echo", {"text": "hi"})).result["taskId"]
    assert (await client.task_in("completed", task_id))["result"]["content"][0]["text"] == "hi"


async def test_a_late_question_surfaces_in_the_task(server, client):
    @server.tool
    async def late(ctx):
        await asyncio.sleep(0.2)
        return await ctx.elicit("Who?", "same") + await ctx.elicit("Again?", "same")

    task_id, keys = (await client.call("late")).result["taskId"], []
    for name in ("A", "B"):
        (key,) = (await client.task_in("input_required", task_id))["inputRequests"]
        assert (await client.task("update", task_id, inputResponses={key: 5})).error[
            "code"
        ] == -32602
        await client.task("update", task_id, inputResponses={key: accept(name)})
        keys.append(key)
    assert (await client.task_in("completed", task_id))["result"]["content"][0]["text"] == "AB"
    assert len(set(keys)) == 2


async def test_outcomes(server, client):
    @server.tool
    async def failing(ctx):
        await asyncio.sleep(0.2)
        if ctx.arguments:
            raise RpcError(-32000, "Crashed")
        return text("No", isError=True)

    calls = [client.call("failing"), client.call("failing", {"hard": True}), client.call("sleep")]
    soft, hard, endless = [(await call).result["taskId"] for call in calls]
    assert (await client.task_in("completed", soft))["result"]["isError"]
    assert (await client.task_in("failed", hard))["error"] == {"code": -32000, "message": "Crashed"}
    await eventually(lambda: server.runs["sleep"])
    for _ in range(2):
        assert (await client.task("cancel", endless)).result["resultType"] == "complete"
    await client.task_in("cancelled", endless)
    await eventually(lambda: server.seen("notifications/cancelled"))


async def test_a_task_is_its_callers_until_it_expires(server, run_bridge):
    running = await run_bridge(server.url, task_after=0.01, task_ttl=0.3)
    client = running.client.but(capabilities=TASKS, headers=bearer("alice"))
    task_id = (await client.call("sleep", {"seconds": 0.1})).result["taskId"]
    for action in ("get", "update", "cancel"):
        assert (
            "another caller"
            in (await client.but(headers=bearer("bob")).task(action, task_id)).error["message"]
        )
        assert (await client.but(capabilities={}).task(action, task_id)).error["code"] == -32021
        assert (await client.task(action, "made up")).error["code"] == -32602
    mislabelled = await client.request(
        "tasks/get", {"taskId": task_id}, headers={"Mcp-Name": "other"}
    )
    assert mislabelled.error["code"] == -32020
    assert (await client.call("sleep", retry={"requestState": task_id})).error["code"] == -32602
    await client.task_in("completed", task_id)
    await eventually(lambda: running.level("tasks") == 0)
    assert "expired" in (await client.task("get", task_id)).error["message"]


async def test_status_notifications(client):
    task_id = (await client.call("sleep", {"seconds": 0.3})).result["taskId"]
    async with client.but(headers=bearer("bob")).listen(taskIds=[task_id]) as events:
        assert events.honoured == {}
    async with client.listen(taskIds=[task_id, "made up"]) as events:
        assert events.honoured == {"taskIds": [task_id]}
        while (update := (await events.next())["params"])["status"] == "working":
            pass
        assert (update["taskId"], update["result"]["content"][0]["text"]) == (task_id, "awake")
    wanted = {"notifications": {"taskIds": [task_id]}}
    assert (await client.but(capabilities={}).request("subscriptions/listen", wanted)).error[
        "code"
    ] == -32021


async def test_a_legacy_task_is_driven_on_its_own_session(server, run_bridge):
    server.tool(server.tools["ask"], "job", **AS_TASK)
    server.tool(server.tools["sleep"], "endless", **AS_TASK)
    plain = (await run_bridge(server.url)).client
    assert (await plain.call("job")).error["code"] == -32021
    assert not server.seen("tools/call")
    client = plain.but(capabilities=TASKS)
    assert b"execution" not in (await client.request("tools/list")).body

    task_id = (await client.call("job")).result["taskId"]
    waiting = await client.task_in("input_required", task_id)
    await client.task(
        "update", task_id, inputResponses=dict.fromkeys(waiting["inputRequests"], accept("Ada"))
    )
    finished = await client.task_in("completed", task_id)
    assert finished["result"]["content"][0]["text"] == "Ada"
    assert "related-task" not in json.dumps([waiting, finished])
    assert b"related-task" in server.seen("answer")[0].body

    task_id = (await client.call("endless")).result["taskId"]
    await eventually(lambda: server.seen("tasks/get"))
    await client.task("cancel", task_id)
    await eventually(lambda: server.seen("tasks/cancel"))


async def test_a_legacy_task_outlives_a_dropped_connection(streamable, run_bridge):
    streamable.tool(streamable.tools["sleep"], "job", **AS_TASK)
    client = (await run_bridge(streamable.url)).client.but(capabilities=TASKS)
    task_id = (await client.call("job", {"seconds": 0.3})).result["taskId"]
    await eventually(lambda: streamable.seen("tasks/result"))
    streamable.drop_connections()
    await client.task_in("completed", task_id)
    assert streamable.runs["job"] == 1
