"""Things that a run holds from their first use until its end."""
