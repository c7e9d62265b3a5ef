"""The `mcp-bridge` command line."""
