// Takes the unmodified ably-js through the relay, and prints what it saw.
// Usage: node relay-sdk.mjs PORT KEY CHANNEL json|msgpack
import { connect, createServer } from 'node:net';
import { once } from 'node:events';
import Ably from 'ably';

const [relayPort, key, name, format] = process.argv.slice(2);
setTimeout(() => process.exit(1), 30_000);

// The viewer goes through this proxy, so that its socket can be cut.
const sockets = new Set();
const proxy = createServer((near) => {
  const far = connect(Number(relayPort), '127.0.0.1');
  for (const socket of [near, far]) sockets.add(socket.on('error', () => {}));
  near.pipe(far).pipe(near);
});
await once(proxy.listen(0, '127.0.0.1'), 'listening');

const client = (port, options) =>
  new Ably.Realtime({
    key,
    endpoint: '127.0.0.1',
    port,
    tls: false,
    fallbackHosts: [],
    transports: ['web_socket'],
    disableConnectivityCheck: true,
    connectivityCheckUrl: `http://127.0.0.1:${port}/time`,
    wsConnectivityCheckUrl: `ws://127.0.0.1:${port}/`,
    useBinaryProtocol: format === 'msgpack',
    logLevel: 0,
    ...options,
  });

const writer = client(Number(relayPort)).channels.get(name);
const viewer = client(proxy.address().port, { useTokenAuth: true, clientId: 'alice' });
const view = viewer.channels.get(name);

let live = '';
const complete = new Promise((resolve) => {
  view.subscribe('text', ({ action, data }) => {
    live = action === 'message.append' ? live + data : data;
    if (live.endsWith('three')) resolve();
  });
});
await view.attach();
await writer.publish('object', { a: 1 });
const [serial] = (await writer.publish('text', '')).serials;
await writer.appendMessage({ serial, data: 'one ' });

const connectionId = viewer.connection.id;
const reattached = view.once('attached');
for (const socket of sockets) socket.destroy();
await writer.appendMessage({ serial, data: 'two ' });
const { resumed } = await reattached;
await writer.appendMessage({ serial, data: 'three' });
await complete;

const late = client(Number(relayPort)).channels.get(name, { params: { rewind: '1' } });
const rewound = await new Promise((resolve) => late.subscribe(({ data }) => resolve(data)));
const pages = [];
let page = await late.history({ untilAttach: true, limit: 1 });
for (; page; page = await page.next()) pages.push(page.items.map(({ data }) => data));

const forged = { name: 'ai-run-start', extras: { ai: { transport: { 'run-id': 'run' } } } };
const unreadable = { data: '{', encoding: 'json' };
const refusals = await Promise.all(
  [forged, unreadable].map((message) => view.publish(message).catch(({ code }) => code)),
);

const sameConnection = viewer.connection.id === connectionId;
const rules = view.params.stepwireRules;
console.log(JSON.stringify({ live, resumed, sameConnection, pages, rewound, refusals, rules }));
process.exit();
