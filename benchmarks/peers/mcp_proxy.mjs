// npm's mcp-proxy as a library, over one connected client: mcp_proxy.mjs URL PORT
import { Client, SSEClientTransport, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { Server } from "@modelcontextprotocol/server";
import { proxyServer, startHTTPServer } from "mcp-proxy";

const [url, port] = process.argv.slice(2);
const Transport = url.endsWith("/sse") ? SSEClientTransport : StreamableHTTPClientTransport;
const client = new Client({ name: "mcp-proxy", version: "1" }, { capabilities: {} });
await client.connect(new Transport(new URL(url)));
const serverCapabilities = client.getServerCapabilities();

await startHTTPServer({
  host: "127.0.0.1",
  port: Number(port),
  createServer: async () => {
    const server = new Server(client.getServerVersion(), { capabilities: serverCapabilities });
    await proxyServer({ client, server, serverCapabilities });
    return server;
  },
});
