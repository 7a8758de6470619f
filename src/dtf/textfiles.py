"""Decoding the text files that users write, whichever editor or shell saved them."""

import codecs


def decode(data: bytes, errors: str = "strict") -> str:
    """The text of a file in UTF-8, or in the UTF-16 that PowerShell's `>` writes."""
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig", errors)
