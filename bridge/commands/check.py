"""`mcp-bridge check`: a preflight's findings as a table or as JSON."""

import asyncio
import textwrap

import click
import msgspec

from adapters.jsontext import encode
from bridge.commands.preflight import Report, inspect_server
from bridge.commands.sources import Sources
from bridge.telemetry import logs

_AT_ONCE = 8
_COLUMNS = "SERVER STATUS TRANSPORT REVISION TOOLS PROMPTS RESOURCES AUTH LATENCY BRIDGE"


async def check(sources: Sources, *, as_json: bool) -> int:
    _, upstreams = sources.read()
    logs.configure("warning", "auto")
    slots = asyncio.Semaphore(_AT_ONCE)

    async def inspect(name: str) -> Report:
        async with slots:
            return await inspect_server(name, upstreams[name])

    reports = await asyncio.gather(*map(inspect, upstreams))
    if as_json:
        click.echo(msgspec.json.format(encode({"servers": reports})))
    else:
        click.echo("\n".join([_table(reports), *map(_details, reports)]))
    return int(any(report.status != "ok" for report in reports))


def _table(reports: list[Report]) -> str:
    rows = [tuple(_COLUMNS.split()), *(_row(report) for report in reports)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(report: Report) -> tuple[str, ...]:
    cells = (
        report.name,
        report.status,
        report.transport,
        report.revision,
        *(report.counts.get(kind) for kind in ("tools", "prompts", "resources")),
        report.auth,
        None if report.latency_ms is None else f"{report.latency_ms:g} ms",
        {True: "needed", False: "not needed", None: None}[report.needs_bridge],
    )
    return tuple(logs.printable("-" if cell is None else str(cell)) for cell in cells)


def _details(report: Report) -> str:
    facts = [("server", report.server), ("capabilities", ", ".join(report.capabilities))]
    facts += [("translated", each) for each in report.translated]
    facts += [("will not work", each) for each in report.limitations]
    facts += [("challenge", report.challenge), ("problem", report.problem)]
    lines = [
        textwrap.fill(
            logs.printable(text), 100, initial_indent=f"  {label:15}", subsequent_indent=" " * 17
        )
        for label, text in facts
        if text
    ]
    return "\n".join(["", logs.printable(report.name), *lines])
