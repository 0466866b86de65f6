// Serves the page, which talks to the gateway directly.

import { readFileSync } from "node:fs";
import { createServer } from "node:http";

import { build } from "esbuild";

const { GATEWAY = "http://127.0.0.1:8000", PORT = "3000" } = process.env;

const bundle = await build({
  entryPoints: ["main.tsx"],
  bundle: true,
  format: "esm",
  define: { GATEWAY: JSON.stringify(GATEWAY) },
  write: false,
});
const script = ["text/javascript", bundle.outputFiles[0].text];
const page = ["text/html", readFileSync("index.html")];

const server = createServer(({ url }, reply) => {
  const [type, body] = url === "/main.js" ? script : page;
  reply.writeHead(200, { "Content-Type": type }).end(body);
});
server.listen(PORT, "127.0.0.1", () => console.log(`http://127.0.0.1:${server.address().port}`));
