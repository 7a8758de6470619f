"""Encryption and authentication of a connection's bytes. Python's TLS takes a shared secret only from 3.13 on."""

import hashlib
import hmac

_TAG_BYTES = 32


class Cipher:
    """One direction of one connection: encrypt-then-MAC, with a SHAKE-256 key stream and HMAC-SHA256.

    Both cover the record's number, so a record that is replayed, dropped or reordered fails the check too.
    """

    def __init__(self, key: bytes) -> None:
        self._stream_key, self._mac_key = (hmac.digest(key, use, "sha256") for use in (b"stream", b"mac"))
        self._count = 0
        #: If not, records are only authenticated, which is several times as fast.
        self.hides_data = True

    def encrypt(self, data: bytes) -> bytes:
        """The next record."""
        number = self._next_number()
        encrypted = self._xor(number, data)
        return encrypted + hmac.digest(self._mac_key, number + encrypted, "sha256")

    def decrypt(self, record: bytes) -> bytes:
        """The data in the next record. Raises ConnectionError if the peer did not send exactly this one."""
        number, encrypted = self._next_number(), record[:-_TAG_BYTES]
        if not hmac.compare_digest(record[-_TAG_BYTES:], hmac.digest(self._mac_key, number + encrypted, "sha256")):
            raise ConnectionError("a message was changed on its way")
        return self._xor(number, encrypted)

    def _next_number(self) -> bytes:
        self._count += 1
        return self._count.to_bytes(8, "big")

    def _xor(self, number: bytes, data: bytes) -> bytes:
        if not self.hides_data:
            return data
        stream = hashlib.shake_256(self._stream_key + number).digest(len(data))
        return (int.from_bytes(data, "big") ^ int.from_bytes(stream, "big")).to_bytes(len(data), "big")
