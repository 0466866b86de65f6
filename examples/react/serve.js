// Serves the page, and passes /api on to the gateway so that the two share an origin.

import { readFileSync } from "node:fs";
import { createServer, request } from "node:http";

import { build } from "esbuild";

const { GATEWAY = "http://127.0.0.1:8000", PORT = "3000" } = process.env;

const bundle = await build({
  entryPoints: ["main.tsx"],
  bundle: true,
  format: "esm",
  write: false,
});
const script = ["text/javascript", bundle.outputFiles[0].text];
const page = ["text/html", readFileSync("index.html")];

const server = createServer((incoming, reply) => {
  const { url, method, headers } = incoming;
  if (!url.startsWith("/api/")) {
    const [type, body] = url === "/main.js" ? script : page;
    reply.writeHead(200, { "Content-Type": type }).end(body);
    return;
  }
  const forwarded = request(GATEWAY + url, { method, headers }, (answer) => {
    answer.pipe(reply.writeHead(answer.statusCode, answer.headers));
  });
  incoming.pipe(forwarded.on("error", () => reply.destroy()));
});
server.listen(PORT, "127.0.0.1", () => console.log(`http://127.0.0.1:${server.address().port}`));
