import { useLayoutEffect, useRef } from "preact/hooks";

/** Text that grows by appending. Replacing a text node's data would drop a selection inside it. */
export function GrowingText({ text }: { text: string }) {
  const holder = useRef<HTMLSpanElement>(null);
  useLayoutEffect(() => {
    const node = holder.current?.firstChild;
    if (node instanceof Text && text.startsWith(node.data))
      node.appendData(text.slice(node.length));
    else holder.current?.replaceChildren(text);
  }, [text]);
  return <span ref={holder} />;
}
