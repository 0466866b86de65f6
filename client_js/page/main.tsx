import { render } from "preact";

import { App } from "./App.tsx";
import type { Config } from "./config.ts";

const root = document.getElementById("page") as HTMLElement;
try {
  const response = await fetch("config.json");
  render(<App config={(await response.json()) as Config} />, root);
} catch (error) {
  root.textContent = `The page could not start. Is stepwire dev still running? (${String(error)})`;
}
