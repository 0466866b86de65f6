"""The relay: a durable channel server that the stock Ably SDKs can talk to.

sockets -> connection --+                     +-> commit -> store
                        +-> hub -> channel ---+
rest -------------------+                     +-> broadcaster -> attachments

An agent's plain append skips `commit` when the store can take it at once: see `appends`.
"""

from stepwire.relay.app import Relay
from stepwire.relay.server import serve

__all__ = ["Relay", "serve"]
