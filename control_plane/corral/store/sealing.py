"""Encryption at rest, under the secret key."""

import base64
import hashlib
import hmac
import json
from functools import cached_property

from cryptography.fernet import Fernet, InvalidToken


class SecretKey:
    def __init__(self, secret: str) -> None:
        self._secret = secret

    @cached_property
    def _key(self) -> bytes:
        # The secret may be a passphrase, so it is stretched. Stored keys depend on these parameters.
        return hashlib.scrypt(self._secret.encode(), salt=b"corral worker keys", n=2**14, r=8, p=1, dklen=32)

    @cached_property
    def _fernet(self) -> Fernet:
        return Fernet(base64.urlsafe_b64encode(self._key))

    @cached_property
    def fingerprint(self) -> str:
        """Names the key without revealing it."""
        return self.derive("fingerprint").hex()[:8]

    def derive(self, *parts: str) -> bytes:
        """32 bytes that only the secret and these parts give. Stored data depends on them."""
        return hmac.digest(self._key, json.dumps(parts).encode(), "sha256")

    def seal(self, text: str) -> str:
        return self._fernet.encrypt(text.encode()).decode()

    def unseal(self, sealed: str) -> str | None:
        """None if it was sealed under another secret."""
        try:
            return self._fernet.decrypt(sealed).decode()
        except InvalidToken:
            return None


class Sealer:
    """Seals under the secret key. During a rotation it also unseals with a fallback key."""

    def __init__(self, secret: str, fallback: str | None = None) -> None:
        self.key = SecretKey(secret)
        self.fallback = SecretKey(fallback) if fallback and fallback != secret else None

    @property
    def keys(self) -> list[SecretKey]:
        return [self.key, self.fallback] if self.fallback else [self.key]

    def seal(self, text: str) -> str:
        return self.key.seal(text)

    def unseal(self, sealed: str) -> str | None:
        """None if it was sealed under neither key."""
        text = self.key.unseal(sealed)
        return self.fallback.unseal(sealed) if text is None and self.fallback else text
