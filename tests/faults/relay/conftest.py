from tests.integration.relay.conftest import new_store, relay, sqlite_url

__all__ = ["new_store", "relay", "sqlite_url"]
