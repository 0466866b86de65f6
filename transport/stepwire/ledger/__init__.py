"""The long-term store: finished turns, large values and small records, by session, in SQL."""

from typing import TYPE_CHECKING

from stepwire.lazy import lazy_names

if TYPE_CHECKING:
    from stepwire.ledger.ledger import Ledger
else:
    __getattr__ = lazy_names(__name__, {"ledger": ["Ledger"]})

__all__ = ["Ledger"]
