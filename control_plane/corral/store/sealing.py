"""Encryption at rest, under the secret key."""

import base64
import hashlib
import hmac
import json
from functools import cached_property

from cryptography.fernet import Fernet, InvalidToken


class Sealer:
    def __init__(self, secret: str) -> None:
        self._secret = secret

    @cached_property
    def _key(self) -> bytes:
        # The secret may be a passphrase, so it is stretched. Stored keys depend on these parameters.
        return hashlib.scrypt(self._secret.encode(), salt=b"corral worker keys", n=2**14, r=8, p=1, dklen=32)

    @cached_property
    def _fernet(self) -> Fernet:
        return Fernet(base64.urlsafe_b64encode(self._key))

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
