"""Serves a legacy MCP server as a stateless 2026-07-28 one. See docs/architecture.md.

`protocol` holds the rules and does no I/O. `core` holds what outlives a request: sessions, calls,
listeners and tasks. `frontend` speaks HTTP to clients, and `commands` is the command line.
"""
