// The official TypeScript client: client.mjs URL PLAN. Prints what it saw as JSON.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const plan = JSON.parse(process.argv[3]);
const client = new Client(
  { name: "interop", version: "1" },
  {
    capabilities: { elicitation: { form: {}, url: {} }, sampling: {}, roots: {} },
    versionNegotiation: { mode: { pin: "2026-07-28" } },
  },
);
client.setRequestHandler("elicitation/create", () => ({ action: "accept", content: { name: "Ada" } }));
client.setRequestHandler("roots/list", () => ({ roots: [{ uri: "file:///project" }] }));
client.setRequestHandler("sampling/createMessage", () => ({
  role: "assistant",
  model: "test",
  content: { type: "text", text: "sampled" },
}));
const updated = new Promise((resolve) =>
  client.setNotificationHandler("notifications/resources/updated", (n) => resolve(n.params.uri)),
);
await client.connect(new StreamableHTTPClientTransport(new URL(process.argv[2])));

const seen = { tools: (await client.listTools()).tools.map((tool) => tool.name), results: {}, progress: 0 };
const subscription = await client.listen({ resourceSubscriptions: [plan.uri] });
for (const [name, args] of Object.entries(plan.calls)) {
  const result = await client.callTool({ name, arguments: args }, { onprogress: () => seen.progress++ });
  seen.results[name] = result.content.map((block) => block.text).join(" ");
}
seen.updated = await updated;
await subscription.close();
await client.close();
console.log(JSON.stringify(seen));
