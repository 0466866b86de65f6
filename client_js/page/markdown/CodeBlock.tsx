import bash from "highlight.js/lib/languages/bash";
import css from "highlight.js/lib/languages/css";
import go from "highlight.js/lib/languages/go";
import javascript from "highlight.js/lib/languages/javascript";
import json from "highlight.js/lib/languages/json";
import python from "highlight.js/lib/languages/python";
import rust from "highlight.js/lib/languages/rust";
import sql from "highlight.js/lib/languages/sql";
import typescript from "highlight.js/lib/languages/typescript";
import xml from "highlight.js/lib/languages/xml";
import yaml from "highlight.js/lib/languages/yaml";
import { createLowlight } from "lowlight";
import type { ComponentChild } from "preact";
import { memo } from "preact/compat";

import { CopyButton } from "../widgets/CopyButton.tsx";
import { GrowingText } from "../widgets/GrowingText.tsx";

const lowlight = createLowlight({
  bash,
  css,
  go,
  javascript,
  json,
  python,
  rust,
  sql,
  typescript,
  xml,
  yaml,
});

/** A streaming block is highlighted anew on every frame, so only this much of it gets colour. */
const HIGHLIGHTED_LENGTH = 8000;

type SyntaxNode = ReturnType<typeof lowlight.highlight>["children"][number];

export const CodeBlock = memo(function CodeBlock({
  code,
  language,
}: {
  code: string;
  language: string;
}) {
  const coloured = lowlight.registered(language) ? code.slice(0, HIGHLIGHTED_LENGTH) : "";
  return (
    <div class="code" dir="ltr">
      <div class="code-bar">
        <span>{language}</span>
        <CopyButton label="Copy code" text={() => code} />
      </div>
      <pre tabIndex={0}>
        <code>
          {coloured && lowlight.highlight(language, coloured).children.map(span)}
          <GrowingText text={code.slice(coloured.length)} />
        </code>
      </pre>
    </div>
  );
});

function span(node: SyntaxNode): ComponentChild {
  if (node.type === "text") return <GrowingText text={node.value} />;
  if (node.type !== "element") return null;
  const classes = node.properties.className as string[];
  return <span class={classes.join(" ")}>{node.children.map(span)}</span>;
}
