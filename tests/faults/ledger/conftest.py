from tests.integration.ledger.conftest import ledger, ledger_url

__all__ = ["ledger", "ledger_url"]
