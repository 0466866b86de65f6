from stepwire.redaction import redact, secrets_in

__all__ = ["redact", "secrets_in"]
