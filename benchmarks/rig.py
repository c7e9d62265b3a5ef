"""The processes of one benchmark, and how often and how long each is measured."""

import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.load import Cost, wrk
from tests.support.processes import ROOT, Process, bridge_process, free_port

BRIDGE = "bridge"
_WARM_UP_ROUNDS = 2  # Node's compiler needs them
_PEERS = Path(__file__).with_name("peers")
_PEER_COMMANDS = {
    "mcp-proxy": ["node", _PEERS / "mcp_proxy.mjs"],
    "fastmcp": [ROOT / ".peers" / "fastmcp" / "bin" / "python", _PEERS / "fastmcp_proxy.py"],
}
PEERS = tuple(_PEER_COMMANDS)
UPSTREAM = [sys.executable, "-m", "benchmarks.upstream"]


class Rig(ExitStack):
    def __init__(self, http, seconds, rounds, peers):
        super().__init__()
        self.http, self.seconds, self.rounds, self.peers = http, seconds, rounds, peers

    async def start(self, process):
        self.callback(process.kill)
        return await process.start()

    async def upstream(self, path="/mcp", kind="legacy", tools=0):
        port = free_port()
        return await self.start(Process([*UPSTREAM, kind, port, tools], port, path))

    async def bridge(self, *arguments, **options):
        return await self.start(bridge_process("--metrics-port", 0, *arguments, **options))

    async def contender(self, name, upstream):
        if name == BRIDGE:
            return await self.bridge(upstream.url)
        port = free_port()
        command = [*_PEER_COMMANDS[name], upstream.url, port]
        return await self.start(Process(command, port, env={"FASTMCP_CHECK_FOR_UPDATES": "off"}))

    async def contenders(self, upstream):
        return {name: await self.contender(name, upstream) for name in (BRIDGE, *self.peers)}

    async def in_turns(self, measures):
        """Medians, after rounds to warm up. Taking turns spreads the machine's noise evenly."""
        costs = {name: [] for name in measures}
        for _ in range(_WARM_UP_ROUNDS + self.rounds):
            for name, measure in measures.items():
                costs[name].append(await measure())
        return {name: Cost.median(each[_WARM_UP_ROUNDS:]) for name, each in costs.items()}

    def load(self, process, work, **options):
        return lambda: wrk(process, work, self.seconds, **options)

    async def compare(self, processes, work, **options):
        loads = {name: self.load(each, work, **options) for name, each in processes.items()}
        return await self.in_turns(loads)
