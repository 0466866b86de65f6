import { tool } from 'ai';
import { z } from 'zod';

export const tools = {
  clock: tool({
    description: 'Read the clock.',
    inputSchema: z.object({}),
    execute: async () => String(process.hrtime.bigint()),
  }),
};
