"""Encryption of workers' keys at rest."""

import base64
import hashlib
from functools import cached_property

from cryptography.fernet import Fernet, InvalidToken


class Sealer:
    def __init__(self, secret: str) -> None:
        self._secret = secret

    @cached_property
    def _fernet(self) -> Fernet:
        # The secret may be a passphrase, so it is stretched. Stored keys depend on these parameters.
        key = hashlib.scrypt(self._secret.encode(), salt=b"corral worker keys", n=2**14, r=8, p=1, dklen=32)
        return Fernet(base64.urlsafe_b64encode(key))

    def seal(self, text: str) -> str:
        return self._fernet.encrypt(text.encode()).decode()

    def unseal(self, sealed: str) -> str | None:
        """None if it was sealed under another secret."""
        try:
            return self._fernet.decrypt(sealed).decode()
        except InvalidToken:
            return None
