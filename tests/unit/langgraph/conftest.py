from tests.integration.langgraph.conftest import no_tracing

__all__ = ["no_tracing"]
