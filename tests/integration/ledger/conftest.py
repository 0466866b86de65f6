import pytest

from stepwire.ledger import Ledger


@pytest.fixture(params=["sqlite", "postgres"])
def ledger_url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_url()
    return f"sqlite:///{tmp_path}/ledger.db"


@pytest.fixture
async def ledger(ledger_url):
    opened = Ledger(ledger_url)
    yield opened
    await opened.close()
