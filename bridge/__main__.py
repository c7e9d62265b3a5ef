from bridge.commands.cli import main

main(prog_name="mcp-bridge")
