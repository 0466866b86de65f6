import type { Config } from "../config.ts";
import { useAction } from "../session/useAction.ts";
import { useCurrentSession } from "../session/useSession.ts";
import { Problem } from "../widgets/Problem.tsx";
import { focusComposer } from "./Composer.tsx";

export function Welcome({ config }: { config: Config }) {
  const session = useCurrentSession();
  const start = useAction();

  function send(prompt: string) {
    start.run(() => session.send(prompt));
    focusComposer();
  }

  return (
    <div class="welcome">
      <svg class="wire" viewBox="0 0 300 64" aria-hidden="true">
        <path class="failed" d="M96 32h42" />
        <path class="failed-end" d="m144 28 8 8m0-8-8 8" />
        <path d="M6 56h44a8 8 0 0 0 8-8v-8a8 8 0 0 1 8-8h22a8 8 0 0 0 8-8v-8a8 8 0 0 1 8-8h160" />
        <circle cx="6" cy="56" r="4.5" />
        <circle cx="78" cy="32" r="4.5" />
        <circle cx="176" cy="8" r="4.5" />
        <circle class="live" cx="264" cy="8" r="6" />
      </svg>
      <h2>Every reply gets through.</h2>
      <p>
        Each one is a Temporal workflow, streamed step by step. Reload in mid-sentence, open this
        address in a second tab, or press Stop from either.
      </p>
      <ul class="starters">
        {config.starters.map(({ title, prompt }) => (
          <li key={title}>
            <button type="button" onClick={() => send(prompt)}>
              <strong>{title}</strong> <span>{prompt}</span>
            </button>
          </li>
        ))}
      </ul>
      <Problem text={start.problem} />
    </div>
  );
}
