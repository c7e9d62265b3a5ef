"""The Node peers: the TypeScript client, server-everything and the official conformance suite."""

import json
import re

import pytest
import yaml

from tests.peers.conformance_server import equip
from tests.support.client import TASKS, accept
from tests.support.official import EVERYTHING_PLAN, check_tour, python_tour, sdk_plan
from tests.support.processes import NODE_MODULES, PEERS, everything_server, run, sdk_server

pytestmark = pytest.mark.interop

SUITE = NODE_MODULES / "conformance"
HEADER_SCENARIOS = ["http-header-validation", "http-custom-header-server-validation"]


async def typescript_tour(url, plan):
    uri, calls = plan
    script = json.dumps({"uri": uri, "calls": {name: call[0] for name, call in calls.items()}})
    finished = await run("node", PEERS / "node" / "client.mjs", url, script)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


@pytest.mark.parametrize("version", ["1.9.4", "1.30.0"])
async def test_typescript_client_with_python_servers(version, transport, launch, run_bridge):
    server = await launch(sdk_server(version, transport))
    url = (await run_bridge(server.url)).client.url
    check_tour(await typescript_tour(url, sdk_plan(version)), sdk_plan(version))


@pytest.mark.parametrize("tour", [python_tour, typescript_tour])
async def test_both_clients_with_server_everything(tour, transport, launch, run_bridge):
    server = await launch(everything_server(transport))
    url = (await run_bridge(server.url)).client.url
    check_tour(await tour(url, EVERYTHING_PLAN), EVERYTHING_PLAN)


async def test_server_everything_over_stdio(run_bridge):
    script = NODE_MODULES / "server-everything" / "dist" / "index.js"
    url = (await run_bridge(command=["node", str(script), "stdio"])).client.url
    check_tour(await python_tour(url, EVERYTHING_PLAN), EVERYTHING_PLAN)


async def test_a_legacy_task_with_its_elicitation(transport, launch, run_bridge):
    server = await launch(everything_server(transport))
    plain = (await run_bridge(server.url)).client
    client = plain.but(capabilities={**TASKS, "roots": None})
    arguments = {"topic": "python", "ambiguous": True}
    assert (await plain.call("simulate-research-query", arguments)).error["code"] == -32021
    assert b"taskSupport" not in (await client.request("tools/list")).body

    task_id = (await client.call("simulate-research-query", arguments)).result["taskId"]
    (key,) = (await client.task_in("input_required", task_id))["inputRequests"]
    answer = {**accept(""), "content": {"interpretation": "snake"}}
    await client.task("update", task_id, inputResponses={key: answer})
    finished = await client.task_in("completed", task_id)
    assert "python (snake)" in finished["result"]["content"][0]["text"]
    assert "related-task" not in json.dumps(finished)


async def test_the_conformance_suite(server, run_bridge, tmp_path):
    """Every required scenario, both header scenarios and every tasks scenario, with no warning."""
    equip(server)
    url = (await run_bridge(server.url, task_after=0.3)).client.url
    command = ["server", "--url", url, "--requirements", "2026-07-28", "--output-dir", tmp_path]
    finished = await run("node", SUITE / "dist" / "index.js", *command)

    requirements = yaml.safe_load((SUITE / "requirements" / "2026-07-28.yaml").read_text())
    unscored = [entry["scenario"] for entry in requirements["not_scored"]]
    tasks = [name for name in unscored if name.startswith("tasks-")]
    assert (len(requirements["server"]), len(tasks)) == (37, 10)
    checks = {
        re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.*", path.parent.name)[1]: json.loads(
            path.read_text()
        )
        for path in tmp_path.glob("*/checks.json")
    }
    scenarios = [*requirements["server"], *HEADER_SCENARIOS, *tasks]
    problems = [
        (scenario, check["id"], check.get("errorMessage"))
        for scenario in scenarios
        for check in checks[scenario]
        if check["status"] in ("FAILURE", "WARNING")
    ]
    assert problems == []
    skipped = [name for name in scenarios if all(c["status"] != "SUCCESS" for c in checks[name])]
    assert skipped == ["tasks-status-notifications"]  # the suite has no check for it yet
    assert finished.returncode == 0, finished.stdout
