// One activity per inference and one per tool call, each published as one Step.
import { stepIdFor } from '@ably/ai-transport/temporal';
import {
  pendingToolCalls,
  stripToolExecutes,
  vercelRunOutcome,
  withAgentSession,
} from '@ably/ai-transport/vercel';
import { createOpenAICompatible } from '@ai-sdk/openai-compatible';
import { Context } from '@temporalio/activity';
import { convertToModelMessages, stepCountIs, streamText } from 'ai';

import { createClient } from './config.mjs';
import { tools } from './tools.mjs';

const model = createOpenAICompatible({
  name: 'scripted',
  baseURL: process.env.OPENAI_API_BASE,
  apiKey: process.env.OPENAI_API_KEY,
}).chatModel('scripted');

/** Runs `body` on the open run, with a client of its own and a heartbeat every second. */
async function withAdoptedRun({ ids, invocation }, body) {
  const context = Context.current();
  const heartbeat = setInterval(() => context.heartbeat(), 1000);
  const client = createClient();
  try {
    return await withAgentSession({ client, invocation }, async (opened) => {
      const hooks = { signal: context.cancellationSignal };
      const run = opened.session.adoptRun(opened.invocation, ids, hooks);
      await run.load();
      return body(run);
    });
  } finally {
    clearInterval(heartbeat);
    client.close();
  }
}

const conversationOf = (run) => run.view.getMessages().map(({ message }) => message);

export function runInferenceStep(input) {
  return withAdoptedRun(input, async (run) => {
    while (run.view.hasOlder()) await run.view.loadOlder();

    // The step starts before the prompt is read, so that a failed attempt is no longer in it.
    const step = run.createStep({ stepId: stepIdFor(input.ids.invocationId) });
    await step.start();

    let modelError;
    const result = streamText({
      model,
      system: 'You are a test assistant.',
      messages: await convertToModelMessages(conversationOf(run)),
      tools: stripToolExecutes(tools),
      abortSignal: run.abortSignal,
      stopWhen: stepCountIs(1),
      maxRetries: 0, // Temporal does the retrying.
      onError: ({ error }) => {
        modelError ??= error;
      },
    });
    const piped = await step.pipe(result.toUIMessageStream());
    const outcome = await vercelRunOutcome(piped, result.finishReason);

    const failure = outcome.reason === 'cancelled' ? undefined : (modelError ?? outcome.error);
    if (failure) {
      await step.end({ reason: 'failed' });
      throw failure;
    }

    await step.end();
    if (outcome.reason !== 'suspend') {
      await run.end(outcome);
      return { kind: outcome.reason };
    }
    return { kind: 'server-tools', serverToolCalls: pendingToolCalls(run.messages) };
  });
}

export function runToolStep(input) {
  return withAdoptedRun(input, async (run) => {
    const { toolCallId, toolName, input: toolInput } = input.toolCall;
    const step = run.createStep({ stepId: stepIdFor(input.ids.invocationId) });
    await step.start();
    try {
      const output = await tools[toolName].execute(toolInput, { abortSignal: run.abortSignal });
      await step.send({ type: 'tool-output-available', toolCallId, output });
    } catch (error) {
      if (!run.abortSignal.aborted) throw error;
    }
    await step.end();
    return { cancelled: run.abortSignal.aborted };
  });
}
