import secrets

import pytest

from tests.support.client import TASKS, accept, bearer
from tests.support.processes import free_port

SECRET, NEXT_SECRET = secrets.token_hex(32), secrets.token_hex(32)


@pytest.fixture
def replica(streamable, run_bridge):
    async def start(*keys, **options):
        port = free_port()
        process = {
            "port": port,
            "secret": keys or (SECRET,),
            "advertise_url": f"http://127.0.0.1:{port}",
        }
        running = await run_bridge(streamable.url, process, task_after=0.3, **options)
        running.client = running.client.but(capabilities=TASKS, headers=bearer("alice"))
        return running

    return start


async def test_a_retry_is_forwarded_with_its_caller_and_its_progress(replica, streamable):
    @streamable.tool
    async def staged(ctx):
        name = await ctx.elicit("Who?")
        ctx.progress(1)
        return name

    owner, other = await replica(token="t"), await replica(token="t")
    alice, bob = (bearer(name) | {"Mcp-Bridge-Token": "t"} for name in ("alice", "bob"))
    retry = (await owner.client.call("staged", headers=alice)).retry_with(accept("Ada"))
    assert (
        "another caller"
        in (await other.client.call("staged", retry=retry, headers=bob)).error["message"]
    )
    last = await other.client.call("staged", retry=retry, headers=alice, meta={"progressToken": 1})
    assert (len(last.notifications), last.text, streamable.runs["staged"]) == (1, "Ada", 1)
    assert other.level("sessions") == 0


async def test_tasks_work_on_any_replica(replica):
    owner, other = await replica(), await replica()
    task_id = (await owner.client.call("sleep")).result["taskId"]
    async with other.client.listen(taskIds=[task_id]) as events:
        assert events.honoured == {"taskIds": [task_id]}
        assert (await other.client.task("get", task_id)).result["status"] == "working"
        await other.client.task("cancel", task_id)
        assert (await events.next())["params"]["status"] == "cancelled"


async def test_a_lost_owner_is_reported_and_nothing_runs_again(replica, streamable):
    owner, other = await replica(), await replica()
    retry = (await owner.client.call("ask")).retry_with(accept("Ada"))
    await owner.bridge.close()
    assert "is gone" in (await other.client.call("ask", retry=retry)).error["message"]
    assert streamable.runs["ask"] == 1


async def test_secrets_rotate_and_a_foreign_handle_names_the_settings(
    replica, streamable, run_bridge
):
    before, during = await replica(SECRET, NEXT_SECRET), await replica(NEXT_SECRET, SECRET)
    for owner, other in ((before, during), (during, before)):
        retry = (await owner.client.call("ask")).retry_with(accept("Ada"))
        refused = await (await run_bridge(streamable.url)).client.call("ask", retry=retry)
        assert "MCP_BRIDGE_SECRET" in refused.error["message"]
        assert "--advertise-url" in refused.error["message"]
        assert (await other.client.call("ask", retry=retry)).text == "Ada"
