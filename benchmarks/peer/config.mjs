import Ably from 'ably';

export const taskQueue = `peer-${process.env.RELAY_PORT}`;
export const temporalAddress = process.env.TEMPORAL_ADDRESS;

const port = Number(process.env.RELAY_PORT);

/** The local relay only: no fallback hosts, and both connectivity probes point back at it. */
const options = {
  key: process.env.STEPWIRE_KEY,
  endpoint: '127.0.0.1',
  port,
  tls: false,
  fallbackHosts: [],
  transports: ['web_socket'],
  disableConnectivityCheck: true,
  connectivityCheckUrl: `http://127.0.0.1:${port}/time`,
  wsConnectivityCheckUrl: `ws://127.0.0.1:${port}/`,
};

export const createClient = () => new Ably.Realtime({ ...options });
