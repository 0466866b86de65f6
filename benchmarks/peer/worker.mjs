import { fileURLToPath } from 'node:url';

import { createAblyTransportPlugin } from '@ably/ai-transport/temporal';
import { createUIMessageCodec } from '@ably/ai-transport/vercel';
import { NativeConnection, Worker } from '@temporalio/worker';

import * as activities from './activities.mjs';
import { createClient, taskQueue, temporalAddress } from './config.mjs';

const worker = await Worker.create({
  connection: await NativeConnection.connect({ address: temporalAddress }),
  taskQueue,
  workflowBundle: { codePath: fileURLToPath(new URL('workflow-bundle.js', import.meta.url)) },
  activities,
  plugins: [
    createAblyTransportPlugin({ codec: createUIMessageCodec(), createClient, heartbeat: true }),
  ],
});
console.log('ready');
await worker.run();
