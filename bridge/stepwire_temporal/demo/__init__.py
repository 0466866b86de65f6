"""What `stepwire dev` runs when it is given no app."""

__all__ = ["STARTERS"]

STARTERS: list[tuple[str, str]] = [
    ("Stream Markdown", "Explain how stepwire works"),
    ("Survive a failure", "Fail once, then retry"),
    ("Run tools in parallel", "Roll three dice and count the primes below five million"),
    ("Ask for approval", "Save a note: buy oat milk"),
    ("Use a browser tool", "What is my time zone?"),
    ("Press Stop", "Tell me a long story"),
]
"""Prompts to try, each with a title."""
