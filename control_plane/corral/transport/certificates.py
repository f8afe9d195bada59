"""Reading PEM files, and saying what is wrong with them. OpenSSL's own errors name neither file nor cause."""

import codecs
import os
import re
import ssl
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID

from corral.domain.errors import StartupError

Usage = Literal["serverAuth", "clientAuth"]

_USAGES = {"serverAuth": ExtendedKeyUsageOID.SERVER_AUTH, "clientAuth": ExtendedKeyUsageOID.CLIENT_AUTH}
# The bytes that begin a DER or PKCS #12 file: a sequence, and a length in one or two bytes.
_DER_STARTS = (b"\x30\x81", b"\x30\x82")
_KEY_BLOCK = re.compile(rb"-----BEGIN (?P<kind>(\w+ )?PRIVATE KEY)-----(?P<body>[^-]*)-----END")
_DESCRIPTORS = Path("/proc/self/fd")

# Some public roots have the serial number 0, so any copy of the system's bundle would print this.
warnings.filterwarnings("ignore", "Parsed a serial number which wasn't positive", module=__name__)


@dataclass(frozen=True)
class PemFile:
    flag: str
    path: Path
    content: bytes = field(repr=False)

    @classmethod
    def read(cls, flag: str, path: Path) -> "PemFile":
        try:
            content = path.read_bytes()
        except OSError as error:
            raise StartupError(f"{flag} {path} cannot be read: {error.strerror}") from None
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as Windows PowerShell's `>` writes
            content = content.decode("utf-16", errors="replace").encode()
        return cls(flag, path, content)

    def error(self, problem: str) -> StartupError:
        return StartupError(f"{self.flag} {self.path} {problem}")

    def certificates(self) -> list[x509.Certificate]:
        try:
            return x509.load_pem_x509_certificates(self.content)
        except (ValueError, x509.InvalidVersion):
            raise self._lacks("certificate", b"BEGIN CERTIFICATE-") from None

    def certificates_pem(self) -> bytes:
        """Without the comments and keys that may stand between them."""
        return b"".join(one.public_bytes(serialization.Encoding.PEM) for one in self.certificates())

    def private_key(self) -> PrivateKeyTypes:
        try:
            return serialization.load_pem_private_key(self.content, password=None)
        except TypeError:
            raise self.error("holds a key with a passphrase. Remove that with `openssl pkey`") from None
        except (ValueError, UnsupportedAlgorithm):
            raise self._lacks("private key", b"PRIVATE KEY-----") from None

    def private_key_pem(self) -> bytes:
        """The key alone, and tidied. It is not encoded anew, which would make an RSA-PSS key a plain RSA one."""
        if not (block := _KEY_BLOCK.search(self.content)):
            raise self._lacks("private key", b"PRIVATE KEY-----")
        lines = re.findall(rb".{1,64}", b"".join(block["body"].split()))
        return b"\n".join([b"-----BEGIN %s-----" % block["kind"], *lines, b"-----END %s-----\n" % block["kind"]])

    def _lacks(self, what: str, marker: bytes) -> StartupError:
        if self.content.startswith(_DER_STARTS):
            return self.error("is DER or PKCS #12. Convert it to PEM with `openssl x509`, `pkey` or `pkcs12`")
        return self.error(f"holds a damaged {what}" if marker in self.content else f"holds no PEM {what}")


class KeyPair:
    """A certificate chain and its key, checked to be fit for use."""

    def __init__(self, chain: PemFile, key: PemFile, usage: Usage) -> None:
        self._chain, self._key = chain, key
        leaf, *issuers = chain.certificates()
        self._leaf, private_key = leaf, key.private_key()
        if private_key.public_key() != leaf.public_key():
            if any(private_key.public_key() == one.public_key() for one in issuers):
                raise chain.error(f"must begin with the certificate of {key.flag} {key.path}, which comes later in it")
            raise key.error(f"is not the key of the first certificate in {chain.flag} {chain.path}")
        now = datetime.now(UTC)
        if now > leaf.not_valid_after_utc:
            raise chain.error(f"expired on {leaf.not_valid_after_utc:%Y-%m-%d %H:%M} UTC")
        if now < leaf.not_valid_before_utc:
            raise chain.error(f"is not valid until {leaf.not_valid_before_utc:%Y-%m-%d %H:%M} UTC")
        for extension in leaf.extensions:
            if isinstance(extension.value, x509.ExtendedKeyUsage) and _USAGES[usage] not in extension.value:
                raise chain.error(f"does not have {usage} in its extended key usage")
        self.chain_pem = chain.certificates_pem()
        self.key_pem = key.private_key_pem()

    @property
    def sha256(self) -> bytes:
        return self._leaf.fingerprint(hashes.SHA256())

    @property
    def hosts(self) -> list[str]:
        """The names and addresses that it is valid for."""
        values = (extension.value for extension in self._leaf.extensions)
        names = [name for value in values if isinstance(value, x509.SubjectAlternativeName) for name in value]
        return [str(name.value) for name in names if isinstance(name, x509.DNSName | x509.IPAddress)]

    def load_into(self, context: ssl.SSLContext) -> None:
        try:
            with self._paths() as (chain, key):
                context.load_cert_chain(chain, key, password="")  # with no password, OpenSSL might prompt for one
        except OSError as error:
            raise self._chain.error(f"is refused by OpenSSL: {error}") from None

    @contextmanager
    def _paths(self) -> Iterator[tuple[Path, Path]]:
        """`ssl` takes only files. It gets what was checked: ours may have changed since, or be too untidy for it."""
        if not hasattr(os, "memfd_create") or not _DESCRIPTORS.is_dir():
            yield self._chain.path, self._key.path
            return
        with os.fdopen(os.memfd_create("key-pair"), "wb") as file:  # in memory, so that the key reaches no disk
            file.write(self.chain_pem + self.key_pem)
            file.flush()
            path = _DESCRIPTORS / str(file.fileno())
            yield path, path
