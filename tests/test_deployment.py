"""The files in deploy/: three replicas behind a real nginx, and the Kubernetes manifests."""

import asyncio
import re
import secrets
from collections import Counter

import pytest
import yaml

from tests.support.client import TASKS, Client, accept, bearer
from tests.support.processes import (
    BRIDGE,
    ROOT,
    Process,
    bridge_process,
    free_port,
    run,
    sdk_server,
)

pytestmark = pytest.mark.deployment

MANIFESTS = ROOT / "deploy" / "kubernetes.yaml"
TEMPORARY_PATHS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@pytest.fixture
def cluster(launch, http, tmp_path):
    async def replica(url, options, env):
        port = free_port()
        address = ["--advertise-url", f"http://127.0.0.1:{port}"]
        return await launch(bridge_process(url, *address, *options, port=port, env=env))

    async def start(urls, *options, edits=None):
        env, port = {"MCP_BRIDGE_SECRET": secrets.token_hex(32)}, free_port()
        replicas = await asyncio.gather(*(replica(url, options, env) for url in urls))
        site = (ROOT / "deploy" / "nginx.conf").read_text()
        ports = {
            f":{8080 + n};": f":{p};" for n, p in enumerate([port, *(r.port for r in replicas)])
        }
        for old, new in (ports | (edits or {})).items():
            assert old in site
            site = site.replace(old, new)
        paths = "".join(f"{kind}_temp_path {kind};" for kind in TEMPORARY_PATHS)
        (tmp_path / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}\n"
            f"http {{ access_log off; {paths}\n{site}}}"
        )
        await launch(Process(["nginx", "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"], port))
        return Client(http, f"http://127.0.0.1:{port}/mcp", headers=bearer("alice")), replicas

    return start


def outcomes(replica):
    return Counter(line["outcome"] for line in replica.logged("request"))


@pytest.mark.parametrize("upstreams", [1, 3])
async def test_a_thousand_calls_of_several_rounds(upstreams, transport, scripted, cluster):
    servers = [await scripted(transport) for _ in range(upstreams)]
    client, replicas = await cluster([servers[n % upstreams].url for n in range(3)])

    async def caller(name):
        own = client.but(headers=bearer(name))
        for tag in (f"{name}-{n}" for n in range(20)):
            last = await own.converse(
                "ask", {"tag": tag, "rounds": 2}, lambda q: accept(q["params"]["message"])
            )
            assert last.text == f"{tag} {tag}? {tag}?"

    await asyncio.gather(*map(caller, range(50)))
    assert sum(server.runs["ask"] for server in servers) == 1000
    assert all(outcomes(replica)["forwarded"] > 100 for replica in replicas)


async def test_a_killed_replica_fails_only_its_own_calls(streamable, cluster):
    client, replicas = await cluster([streamable.url] * 3)
    parked = [await client.call("ask") for _ in range(30)]
    assert outcomes(replicas[0])["input_required"] == 10
    replicas[0].kill()
    retries = [await client.call("ask", retry=each.retry_with(accept("Ada"))) for each in parked]
    assert all("is gone" in each.error["message"] for each in retries[::3])
    assert [each.text for n, each in enumerate(retries) if n % 3] == ["Ada"] * 20
    assert streamable.runs["ask"] == 30


async def test_progress_arrives_while_the_tool_runs(streamable, cluster):
    client, _ = await cluster([streamable.url] * 3)
    async with client.stream("tools/call", {"name": "sleep"}, meta={"progressToken": 1}) as events:
        assert (await events.next())["params"]["message"] == "dozing"


async def test_hashing_keeps_a_callers_session_state(streamable, cluster):
    client, _ = await cluster([streamable.url] * 3, edits={"# hash": "hash"})
    assert [(await client.call("count")).text for _ in range(4)] == ["1", "2", "3", "4"]


async def test_a_task_outlasts_the_proxys_read_timeout(launch, cluster):
    server = await launch(sdk_server("1.2.1", "sse"))
    edits = {"proxy_read_timeout 60s": "proxy_read_timeout 5s"}
    client, _ = await cluster([server.url] * 3, "--task-after", 2, edits=edits)
    client = client.but(capabilities=TASKS, headers={"Connection": "close", **client.headers})
    assert (await client.request("tools/list")).status == 200
    task_id = (await client.call("work", {"seconds": 7})).result["taskId"]
    assert (await client.task_in("completed", task_id))["result"]["content"][0]["text"] == "done"


async def test_the_manifests_match_the_schemas(tmp_path):
    validate = [ROOT / ".peers" / "kubernetes" / "bin" / "kubernetes-validate", "--strict"]
    finished = await run(*validate, MANIFESTS)
    assert (finished.returncode, finished.stdout.count("passed")) == (0, 2), finished.stdout
    misspelt = tmp_path / "misspelt.yaml"
    misspelt.write_text(MANIFESTS.read_text().replace("preStop:", "prestop:"))
    assert (await run(*validate, misspelt)).returncode != 0


async def test_the_pods_settings_start_a_bridge_that_passes_its_probes(launch, http):
    deployment = next(yaml.safe_load_all(MANIFESTS.read_text()))
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    port = free_port()
    env = {each["name"]: each.get("value", secrets.token_hex(32)) for each in container["env"]}
    env = {
        name: re.sub(r"\$\(POD_IP\)|0\.0\.0\.0", "127.0.0.1", text) for name, text in env.items()
    }
    bridge = await launch(
        Process([*BRIDGE, "serve", "--port", port, "--metrics-port", 0], port, env=env)
    )
    for probe in ("readinessProbe", "livenessProbe"):
        async with http.get(bridge.origin + container[probe]["httpGet"]["path"]) as response:
            assert response.status == 200
