# A legacy server and its sidecar: docker compose -f docker/compose.yaml up --build
# Clients use http://127.0.0.1:8080/mcp. Put your own server in place of `legacy`.
name: mcp-legacy-bridge
services:
  legacy:
    image: node:22-slim
    command: [npx, --yes, "@modelcontextprotocol/server-everything@2026.8.31", streamableHttp]
    init: true
    # The bridge's port: the two share this container's network.
    ports: ["127.0.0.1:8080:8080"]

  bridge:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    network_mode: service:legacy
    read_only: true
    cap_drop: [ALL]
    environment:
      MCP_BRIDGE_URL: http://127.0.0.1:3001/mcp
      # Right for one user, on a port that is published to loopback only.
      # For more, remove both and set MCP_BRIDGE_TOKEN or MCP_BRIDGE_JWT_ISSUER.
      MCP_BRIDGE_SESSIONS: home
      MCP_BRIDGE_ALLOW_ANONYMOUS: "true"
