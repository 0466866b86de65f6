"""The relay: a durable channel server that the stock Ably SDKs can talk to.

sockets -> connection --+                     +-> commit -> store
                        +-> hub -> channel ---+
rest -------------------+                     +-> broadcaster -> attachments
"""

from stepwire.relay.app import Relay
from stepwire.relay.server import serve

__all__ = ["Relay", "serve"]
