"""A session's channel and ledger, folded and kept up to date."""
