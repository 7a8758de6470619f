"""dtf's own variables in the working directory's `.env`."""

from pathlib import Path

from dtf.errors import UsageError


def read_dotenv() -> dict[str, str]:
    if not Path(".env").is_file():
        return {}
    from dotenv import dotenv_values

    try:
        values = dotenv_values(".env", encoding="utf-8-sig", interpolate=False)
    except (OSError, ValueError) as error:
        raise UsageError(f".env cannot be read: {error}. Save it as UTF-8.") from None
    return {name: value for name, value in values.items() if name.startswith("DTF_") and value is not None}
