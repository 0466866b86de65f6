// The HTTP side: one workflow per POST. Usage: serve.mjs PORT
import { randomUUID } from 'node:crypto';
import { createServer } from 'node:http';
import { json } from 'node:stream/consumers';

import { Client, Connection } from '@temporalio/client';

import { taskQueue, temporalAddress } from './config.mjs';

const temporal = new Client({ connection: await Connection.connect({ address: temporalAddress }) });

createServer(async (request, response) => {
  const invocation = await json(request);
  const invocationId = randomUUID();
  await temporal.workflow.start('chatWorkflow', {
    taskQueue,
    workflowId: invocationId,
    args: [{ invocation }],
  });
  response.writeHead(200, { 'content-type': 'application/json' });
  response.end(JSON.stringify({ runId: invocationId, invocationId }));
}).listen(Number(process.argv[2]), '127.0.0.1', () => console.log('ready'));
