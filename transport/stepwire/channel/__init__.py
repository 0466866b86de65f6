"""The client's side of the pub/sub channel: `Link`, its three forms, and tokens."""
