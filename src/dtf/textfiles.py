"""Text files as people save them, and dtf's own variables in `.env`."""

import codecs
import io
from pathlib import Path

from dtf.errors import UsageError


def decode(data: bytes, errors: str = "strict") -> str:
    """A text file in UTF-8, or as PowerShell's > writes it."""
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig", errors)


def read_dotenv() -> dict[str, str]:
    if not Path(".env").is_file():
        return {}
    from dotenv import dotenv_values

    try:
        values = dotenv_values(stream=io.StringIO(decode(Path(".env").read_bytes()), None), interpolate=False)
    except (OSError, ValueError) as error:
        raise UsageError(f".env cannot be read: {error}. Save it as UTF-8.") from None
    return {name: value for name, value in values.items() if name.startswith("DTF_") and value is not None}
