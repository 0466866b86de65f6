/** Reading and showing JSON with nothing rounded and nothing hidden. */

const TOKEN = /\\.|"|-?\d[\d.eE+-]*/g;
/** What draws nothing, passes for a space, or reorders its neighbours. */
const HIDDEN = /(?![ \n\t])[\p{C}\p{Z}\p{DI}\u2800]/gu;

/**
 * The value that `text` spells, or undefined if it spells none. An integer that a `number` would
 * round is given as a string of its digits.
 */
export function parseExact(text: string): unknown {
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch {
    return undefined;
  }
  if (!/\d{16}/.test(text)) return value;
  let inString = false;
  const quoted = text.replace(TOKEN, (token) => {
    if (token === '"') inString = !inString;
    const isUnsafe = !inString && /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token));
    return isUnsafe ? `"${token}"` : token;
  });
  return JSON.parse(quoted);
}

/** A tool's input as indented JSON for a person to approve, with hidden characters escaped. */
export function formatInput(input: unknown): string {
  return revealed(JSON.stringify(input ?? null, null, 2));
}

/** `text`, with each hidden character spelt out as JSON would escape it. */
export function revealed(text: string): string {
  const escape = (unit: string) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(HIDDEN, (hidden) => hidden.split("").map(escape).join(""));
}
