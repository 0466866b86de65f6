from tests.integration.threads.conftest import connect, no_tracing

__all__ = ["connect", "no_tracing"]
