"""The pub/sub channel: a narrow seam, and its implementation on the `ably` package."""
