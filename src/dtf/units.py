"""Sizes and times, as people write them."""

import re

from dtf.errors import UsageError


def parse_size(text: str) -> int:
    """Bytes in `4096`, `64K`, `1.5GiB` or `12GB`. As for dd, kB, MB, GB and TB count in thousands."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?(B?)", text.strip().upper())
    base = 1000 if match and match[4] and not match[3] else 1024
    if not match or not (size := round(float(match[1]) * base ** " KMGT".index(match[2] or " "))):
        raise UsageError(f"{text!r} is not a size. Write bytes as 4096, 64K, 16M or 12GB.")
    return int(size)


def parse_capacity(text: str) -> int:
    """Like `parse_size`, for memory or disk: a small number with no unit is an error."""
    if (size := parse_size(text)) < 1000 and text.strip()[-1].isdigit():
        raise UsageError(f"{text} would be bytes. Give it a unit, as in {text.strip()}GB.")
    return size


def format_size(size: float) -> str:
    """Bytes as text with three digits, such as `1.5 GB`."""
    power = next((power for power in range(4) if size < 999.5 * 1000**power), 4)
    return f"{size / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def parse_time(text: str) -> int:
    """Seconds in `90m`, `1h30m`, `2d`, `01:30:00`, `2-12:00:00`, or a bare number of minutes."""
    text = text.strip().lower()
    if re.fullmatch(r"\d+:\d\d", text):
        first, _, second = text.partition(":")
        raise UsageError(f"The time {text} could mean hours or minutes. Write {first}h{second}m or {first}m{second}s.")
    match = (
        re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text)
        or re.fullmatch(r"(\d+)-(\d+)(?::([0-5]\d))?()", text)
        or re.fullmatch(r"()()(\d+)()", text)
        or re.fullmatch(r"(?:(\d+)d ?)?(?:(\d+)h ?)?(?:(\d+)m(?:in)? ?)?(?:(\d+)s)?", text)
    )
    parts = match.groups() if match else ()
    if not (seconds := sum(int(part or 0) * unit for part, unit in zip(parts, (86400, 3600, 60, 1), strict=False))):
        raise UsageError(f"{text!r} is not a time limit. Write it as 90m, 2h30m, 1d or 02:30:00.")
    return seconds
