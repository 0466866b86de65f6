import { withRun } from '@ably/ai-transport/temporal/workflow';
import { proxyActivities } from '@temporalio/workflow';

const { runInferenceStep, runToolStep } = proxyActivities({
  startToCloseTimeout: '5 minutes',
  heartbeatTimeout: '3 seconds',
  retry: { maximumAttempts: 3, initialInterval: '1 second' },
});

export async function chatWorkflow({ invocation }) {
  await withRun(invocation, async (run) => {
    const input = { ids: run.ids, invocation };
    let outcome = await runInferenceStep(input);
    while (outcome.kind === 'server-tools') {
      const results = await Promise.all(
        outcome.serverToolCalls.map((toolCall) => runToolStep({ ...input, toolCall })),
      );
      if (results.some((result) => result.cancelled)) {
        await run.end({ reason: 'cancelled' });
        return;
      }
      outcome = await runInferenceStep(input);
    }
  });
}
