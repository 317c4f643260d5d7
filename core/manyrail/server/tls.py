"""Builds the server's TLS context, with errors that name the setting at fault."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from manyrail.sdk.errors import SettingsError
from manyrail.server.settings import ServerSettings

logger = logging.getLogger(__name__)


def load_tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    """Returns None for plain HTTP."""
    if settings.ssl_certfile is None:
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            if getattr(settings, name):
                raise SettingsError(f"{name} needs ssl_certfile")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_identity(context, settings.ssl_certfile, settings.ssl_keyfile)
    _verify_clients(context, settings)
    if settings.ssl_ciphers:
        with _blame(f"ssl_ciphers {settings.ssl_ciphers!r}", "names no cipher that OpenSSL has"):
            context.set_ciphers(settings.ssl_ciphers)
    return context


def _load_identity(context: ssl.SSLContext, certfile: str, keyfile: str | None) -> None:
    certificate = f"ssl_certfile {certfile!r}"
    key = certificate if keyfile is None else f"ssl_keyfile {keyfile!r}"

    def refuse_password() -> NoReturn:  # or OpenSSL would prompt for one
        raise SettingsError(f"{key} holds an encrypted key; decrypt it with `openssl pkey`")

    # OpenSSL's errors do not say which file is at fault, so the certificate is first read alone.
    with _blame(certificate, "holds no PEM certificate"):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(Path(certfile))
    with _blame(key, "holds no usable PEM private key of the certificate"):
        context.load_cert_chain(certfile, keyfile, refuse_password)


def _verify_clients(context: ssl.SSLContext, settings: ServerSettings) -> None:
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    if settings.ssl_ca_certs is None:
        if settings.ssl_cert_reqs:
            raise SettingsError("ssl_cert_reqs needs ssl_ca_certs, to verify the clients with")
        return
    with _blame(f"ssl_ca_certs {settings.ssl_ca_certs!r}", "holds no PEM certificate"):
        context.load_verify_locations(Path(settings.ssl_ca_certs))
    if not settings.ssl_cert_reqs:
        logger.warning("Clients need no certificate: ssl_ca_certs is unused without ssl_cert_reqs")


@contextmanager
def _blame(subject: str, fault: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        detail = f" ({error.reason})" if getattr(error, "reason", None) else ""
        raise SettingsError(f"{subject} {fault}{detail}") from None
    except OSError as error:
        raise SettingsError(f"{subject} cannot be read: {error.strerror}") from None
