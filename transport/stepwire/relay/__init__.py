"""The relay: a durable channel server that the stock Ably SDKs can talk to.

websocket -> connection --+                     +-> draft -> store
                          +-> hub -> channel ---+
rest ---------------------+                     +-> feed -> attached connections
"""

from stepwire.relay.server import serve

__all__ = ["serve"]
