"""The wire format of `@ably/ai-transport` 0.8.0: envelopes, events, chunks and identities."""
