"""TLS to workers: whom to trust, which certificate to present, and why a handshake failed."""

import os
import ssl
from typing import TYPE_CHECKING

import grpc

from corral.domain.engine_errors import NotDelivered

if TYPE_CHECKING:
    from corral.transport.certificates import KeyPair

SCHEMES = ("https", "grpcs")
#: Under TLS 1.3 a server checks the client's certificate after the handshake, and many then hang up with no alert.
SILENT_REFUSAL_HINT = "if it requires a client certificate, check --client-cert-path"

# OpenSSL's X509_V_ERR_*. The first is for a chain that ends at a trusted CA which is not a root.
_NO_ROOT_CODE, _UNKNOWN_ISSUER_CODES = 2, (18, 19, 20, 21)
_CERTIFICATE_ALERTS = ("CERTIFICATE", "UNKNOWN_CA", "ACCESS_DENIED", "DECRYPT_ERROR")


class ClientTls:
    """By default, the system's CAs and no client certificate."""

    def __init__(self) -> None:
        self._ca_pem = b""
        self._key_pair: KeyPair | None = None
        self._contexts: dict[str, ssl.SSLContext] = {}

    def load(self, ca_pem: bytes, key_pair: "KeyPair | None") -> None:
        """For new connections. If it raises, nothing has changed."""
        contexts = {scheme: _new_context(scheme, ca_pem, key_pair) for scheme in SCHEMES}
        self._ca_pem, self._key_pair, self._contexts = ca_pem, key_pair, contexts

    def context(self, scheme: str) -> ssl.SSLContext:
        if scheme not in self._contexts:
            self._contexts.setdefault(scheme, _new_context(scheme, b"", None))
        return self._contexts[scheme]

    def grpc_credentials(self) -> grpc.ChannelCredentials:
        roots, pair = None, self._key_pair
        if self._ca_pem:
            # Roots that grpcio is given replace its own, so it is given the system's too.
            trusted = self.context("grpcs").get_ca_certs(binary_form=True)
            roots = self._ca_pem + "".join(map(ssl.DER_cert_to_PEM_cert, trusted)).encode()
        if pair is None:
            return grpc.ssl_channel_credentials(roots)
        return grpc.ssl_channel_credentials(roots, pair.key_pem, pair.chain_pem)


#: For a process whose settings name no certificates.
SYSTEM_TLS = ClientTls()


def _new_context(scheme: str, ca_pem: bytes, key_pair: "KeyPair | None") -> ssl.SSLContext:
    is_grpc = scheme == "grpcs"
    context = ssl.create_default_context(cafile=os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH") if is_grpc else None)
    context.set_alpn_protocols(["h2" if is_grpc else "http/1.1"])
    if ca_pem:
        context.load_verify_locations(cadata=ca_pem.decode())
    if key_pair:
        key_pair.load_into(context)
    return context


def missing_authority(error: ssl.SSLCertVerificationError) -> str | None:
    """What must be trusted for the certificate to pass. None if it has another fault, such as a wrong name."""
    if error.verify_code == _NO_ROOT_CODE:
        return "root CA"
    return "CA" if error.verify_code in _UNKNOWN_ISSUER_CODES else None


def explain(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        hint = f"; give its {missing} in --ca-cert-paths" if (missing := missing_authority(error)) else ""
        return f"its TLS certificate was refused: {error.verify_message.rstrip('.')}{hint}"
    reason = _reason(error)
    words = reason.lower().replace("_", " ") or str(error)
    if reason.endswith("CERTIFICATE_REQUIRED"):
        return "it requires a TLS client certificate: give --client-cert-path and --client-key-path"
    if "ALERT" in reason and any(alert in reason for alert in _CERTIFICATE_ALERTS):
        return f"it refused the TLS client certificate in --client-cert-path: {words}"
    if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return f"the TLS handshake failed: {words}; is the URL's scheme right?"
    if reason.endswith("HANDSHAKE_FAILURE"):
        return f"the TLS handshake failed: {words}; {SILENT_REFUSAL_HINT}"
    return f"the TLS handshake failed: {words}"


def late_refusal(cause: Exception | None) -> NotDelivered | None:
    """The error for a connection that was lost before any data came, if an alert says that the handshake failed."""
    if isinstance(cause, ssl.SSLError) and "ALERT" in _reason(cause):
        return NotDelivered(explain(cause))
    return None


def _reason(error: ssl.SSLError) -> str:
    return getattr(error, "reason", None) or ""  # only errors that OpenSSL raised have one
