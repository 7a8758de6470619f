"""A token as people pass it on: its role, its secret, and the fingerprint of the server's certificate."""

import base64
import hashlib
import re
import secrets
from dataclasses import dataclass

from dtf.errors import UsageError

_BYTES = 20
_FORM = re.compile(r"(dtf_(?:admin|lender|submitter)_[a-z2-7]{32})(?:_([a-z2-7]{32}))?")


@dataclass(frozen=True, repr=False)
class Token:
    """A secret that begins with its role, and the fingerprint of the server's certificate. Its repr hides both."""

    secret: str
    fingerprint: str | None

    @staticmethod
    def new(role: str, fingerprint: str) -> "Token":
        """Make a token with a random secret."""
        return Token(f"dtf_{role}_{_base32(secrets.token_bytes(_BYTES))}", fingerprint)

    @staticmethod
    def parse(text: str) -> "Token":
        """Read a token that a user has pasted, or raise a UsageError."""
        if not (match := _FORM.fullmatch(text.strip().strip("\"'"))):
            raise UsageError(
                "That is not a whole token. One begins with dtf_lender_, dtf_submitter_ or dtf_admin_: "
                "copy all of it from your invitation."
            )
        return Token(match[1], match[2])

    @property
    def hash(self) -> str:
        """The SHA-256 that the server stores. The secret is random, so a slow hash would add nothing."""
        return hashlib.sha256(self.secret.encode()).hexdigest()

    def reveal(self) -> str:
        """The whole token as text, for an invitation."""
        return f"{self.secret}_{self.fingerprint}" if self.fingerprint else self.secret


def fingerprint_of(certificate: bytes) -> str:
    """The fingerprint of a certificate in DER."""
    return _base32(hashlib.sha256(certificate).digest()[:_BYTES])


def redact(text: str) -> str:
    """Hide the secret of every token in `text`."""
    return re.sub(r"(dtf_(?:admin|lender|submitter)_)\w+", r"\1...", text)


def _base32(data: bytes) -> str:
    return base64.b32encode(data).decode().lower()
