import { useEffect, useState } from "preact/hooks";

import { IconButton } from "./Icon.tsx";

const OUTCOMES = {
  copied: { icon: "check", label: "Copied" },
  refused: { icon: "alert", label: "The browser refused to copy" },
} as const;

export function CopyButton({ label, text }: { label: string; text: () => string }) {
  const [outcome, setOutcome] = useState<keyof typeof OUTCOMES>();
  useEffect(() => {
    if (!outcome) return;
    const timer = setTimeout(() => setOutcome(undefined), 2000);
    return () => clearTimeout(timer);
  }, [outcome]);

  function copy() {
    navigator.clipboard.writeText(text()).then(
      () => setOutcome("copied"),
      () => setOutcome("refused"),
    );
  }

  const look = outcome ? OUTCOMES[outcome] : ({ icon: "copy", label } as const);
  return <IconButton {...look} onClick={copy} />;
}
