/** Files and large values on their way to the session. */

import { invalid } from "../errors.ts";
import { defined } from "../wire/message.ts";
import type { FilePart, Reference } from "../wire/ui.ts";
import { type Gateway, SLOW_MS } from "./gateway.ts";

const MAX_INLINE_FILE_BYTES = 8 * 1024;
const MAX_FILE_BYTES = 16 * 1024 * 1024;
const PREVIEW_BYTES = 2000;

export function checkFileSize(file: Blob | FilePart): void {
  if ("size" in file && file.size > MAX_FILE_BYTES) {
    throw invalid("This file is too large: the limit is 16 MiB.");
  }
}

/** Gives a file a URL that the agent and other viewers can read. Its message has `count`. */
export async function filePart(
  gateway: Gateway,
  file: Blob | FilePart,
  count: number,
): Promise<FilePart> {
  if (!("size" in file)) return file;
  const mediaType = file.type || "application/octet-stream";
  let url;
  if (file.size * count > MAX_INLINE_FILE_BYTES) {
    url = await upload(gateway, file);
  } else {
    const bytes = new Uint8Array(await file.arrayBuffer());
    url = `data:${mediaType};base64,${btoa(String.fromCharCode(...bytes))}`;
  }
  return defined({ type: "file", url, mediaType, filename: (file as Partial<File>).name });
}

/** Stores a value's JSON, and gives what stands in for it. */
export async function reference(gateway: Gateway, json: Blob): Promise<Reference> {
  checkFileSize(json);
  const stepwireFile = await upload(gateway, json);
  return { stepwireFile, bytes: json.size, preview: await json.slice(0, PREVIEW_BYTES).text() };
}

async function upload(gateway: Gateway, body: Blob): Promise<string> {
  const route = gateway.inSession("files");
  return (await gateway.ask<FilePart>(route, { method: "POST", body }, SLOW_MS)).url;
}
