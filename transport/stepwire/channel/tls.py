"""One TLS context for a process. Loading the certificate store blocks for tens of milliseconds."""

import functools
import ssl

import httpx


@functools.cache
def tls_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()
