"""One legacy MCP session over one of three transports.

`LegacySession` owns the handshake, request ids, pings and cancellation. A `Transport` moves its
messages, and a `Dialer` remembers which transport an upstream speaks. Nothing here imports
`bridge`.
"""
