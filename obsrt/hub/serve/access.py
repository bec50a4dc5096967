"""Reads the endpoint's certificate and token."""

import re
import ssl

from obsrt.base.errors import ConfigError
from obsrt.base.settings import Settings
from obsrt.hub.serve.endpoint import Access

MAX_TOKEN_BYTES = 4096


def read_access(settings: Settings) -> Access:
    if settings.tls_key and not settings.tls_cert:
        raise ConfigError("tls_key needs tls_cert.")
    return Access(
        _tls(settings.tls_cert, settings.tls_key) if settings.tls_cert else None,
        read_token(settings.token_file) if settings.token_file else None,
    )


def read_token(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            token = file.read(MAX_TOKEN_BYTES + 1).strip()
    except OSError as error:
        raise ConfigError(f"cannot read the token in {path}: {error.strerror}.") from None
    if not re.fullmatch(rf"[!-~]{{1,{MAX_TOKEN_BYTES}}}", token):
        raise ConfigError(f"{path} must hold one token, of ASCII with no spaces, saved as UTF-8.")
    return token


def _tls(certificate: str, key: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")  # which never prompts
    except OSError as error:
        raise ConfigError(
            f"cannot serve TLS with {certificate} and the key in {key or 'the same file'}: "
            f"{error.strerror}. Both must be PEM, and the key must have no password."
        ) from None
    return context
