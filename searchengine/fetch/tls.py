"""Browser-compatible TLS: cipher suites, session resumption and missing intermediates."""

import os
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from OpenSSL import crypto

from searchengine.system import clock
from searchengine.system.cache import GenerationalCache, put_bounded
from searchengine.urls.normalization import WEB_SCHEMES

# The suites that browsers offer. They omit DHE: a server that prefers it often has a group of 1024
# bits, which fails the handshake even though another suite would work.
CIPHERS = (
    "@SECLEVEL=2:ECDH+AESGCM:ECDH+CHACHA20:ECDH+AES:RSA+AESGCM:RSA+AES"
    ":!aNULL:!eNULL:!aDSS:!AESCCM:!PSK"
)
_MAX_MISSING_ISSUERS = 3
_MAX_ADDED_CERTIFICATES = 2000
_MAX_SESSIONS = 1024
_MAX_SESSION_AGE_SECONDS = 3600


class _ResumableObject(ssl.SSLObject):
    # When the server's certificate was last verified. A resumed session does not present it.
    verified_at = 0.0

    def getpeercert(self, binary_form: bool = False) -> Any:
        """Return the certificate in binary form, but no decoded fields.

        The event loop decodes it after each handshake, only for `get_extra_info`, at a cost that
        grows with its names. OpenSSL has verified the certificate and the host name by then.
        """
        return super().getpeercert(binary_form) if binary_form else {}


class ResumingContext(ssl.SSLContext):
    """An SSL context that resumes each host's last session, which saves the certificate exchange.

    Each session is offered once, so a server that fails to resume it gets a full handshake next.
    """

    sslobject_class = _ResumableObject

    def __init__(self, protocol: int) -> None:
        self.sessions: dict[str, tuple[ssl.SSLSession, float]] = {}

    def wrap_bio(self, *buffers: Any, **options: Any) -> ssl.SSLObject:
        ssl_object = cast(_ResumableObject, super().wrap_bio(*buffers, **options))
        session, verified_at = self.sessions.pop(ssl_object.server_hostname or "", (None, 0.0))
        if session and clock.now() - verified_at < _MAX_SESSION_AGE_SECONDS:
            ssl_object.session = session
            ssl_object.verified_at = verified_at
        return ssl_object


def save_tls_session(ssl_object: object) -> None:
    """Save the session of `ssl_object` for the next connection to its host.

    Call this after a response has arrived, since TLS 1.3 sends its tickets after the handshake.
    """
    if (
        isinstance(ssl_object, _ResumableObject)
        and ssl_object.server_hostname
        and (session := ssl_object.session)
    ):
        verified_at = ssl_object.verified_at if ssl_object.session_reused else clock.now()
        sessions = cast(ResumingContext, ssl_object.context).sessions
        put_bounded(sessions, ssl_object.server_hostname, (session, verified_at), _MAX_SESSIONS)


def create_tls_context(*, verify: bool) -> ssl.SSLContext:
    context = ResumingContext(ssl.PROTOCOL_TLS_CLIENT)
    if verify:
        context.load_default_certs()
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if key_log_path := os.environ.get("SSLKEYLOGFILE"):
            context.keylog_filename = key_log_path
    else:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["http/1.1"])
    context.set_ciphers(CIPHERS)
    # Allow servers without RFC 5746, which is safe only with renegotiation disabled.
    context.options |= ssl.OP_LEGACY_SERVER_CONNECT | ssl.OP_NO_RENEGOTIATION
    return context


def get_issuer_url(certificate: bytes | x509.Certificate) -> str | None:
    """Return the http(s) URL of the issuer's certificate in `certificate` (RFC 5280, 4.2.2.1)."""
    with suppress(ValueError, x509.ExtensionNotFound, x509.DuplicateExtension, x509.InvalidVersion):
        if isinstance(certificate, bytes):
            certificate = _parse_certificates(certificate)[0]
        extension = certificate.extensions.get_extension_for_class(x509.AuthorityInformationAccess)
        for access in extension.value:
            url = str(access.access_location.value)
            if access.access_method == x509.OID_CA_ISSUERS and url.startswith(WEB_SCHEMES):
                return url
    return None


def _parse_certificates(data: bytes) -> list[x509.Certificate]:
    if b"-----BEGIN" in data[:2000]:
        return x509.load_pem_x509_certificates(data)
    with suppress(ValueError):
        return [x509.load_der_x509_certificate(data)]
    from cryptography.hazmat.primitives.serialization import pkcs7  # Few crawls need it.

    return pkcs7.load_der_pkcs7_certificates(data)[:10]


class IntermediateFetcher:
    """Downloads the intermediate certificates that a server omits, and adds them to `context`.

    A certificate is added only if it chains to a trusted root. `download` returns no bytes for a
    URL that fails.
    """

    def __init__(
        self, context: ssl.SSLContext, download: Callable[[str], Awaitable[bytes]]
    ) -> None:
        self._context = context
        self._download = download
        self._added_count = 0
        # For each origin, whether its issuers are still being fetched.
        self.pending_origins: GenerationalCache[str, bool] = GenerationalCache(8192)

    @cached_property
    def _root_store(self) -> crypto.X509Store:
        store = crypto.X509Store()
        paths = ssl.get_default_verify_paths()
        store.load_locations(paths.cafile, paths.capath)
        return store

    async def complete_chain(self, origin: str, certificate: bytes) -> None:
        """Download the issuers of `certificate`, and then mark `origin` as no longer pending."""
        try:
            chain = _parse_certificates(certificate)[:1]
            for _ in range(_MAX_MISSING_ISSUERS):
                if not (url := get_issuer_url(chain[-1])):
                    break
                chain += _parse_certificates(await self._download(url))
                if self._add_verified_chain(chain):
                    break
        except ValueError, x509.InvalidVersion, crypto.Error:
            pass  # The next request to the origin fails with OpenSSL's error message.
        finally:
            self.pending_origins.put(origin, False, 1)

    def _add_verified_chain(self, chain: list[x509.Certificate]) -> bool:
        """Return whether `chain` leads to a trusted root, and if so add its intermediates."""
        leaf, *intermediates = map(crypto.X509.from_cryptography, chain)
        try:
            verified = crypto.X509StoreContext(
                self._root_store, leaf, intermediates
            ).get_verified_chain()
        except crypto.X509StoreContextError:
            return False
        for issuer in verified[1:-1] if self._added_count < _MAX_ADDED_CERTIFICATES else ():
            self._added_count += 1
            self._context.load_verify_locations(
                cadata=issuer.to_cryptography().public_bytes(Encoding.DER)
            )
        return True
