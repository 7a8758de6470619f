"""Masks tokens, passwords and keys in commands, settings and error messages."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

MASK = "***"
#: These match a name's words, in lower case and joined by "_".
_SECRET_NAME = re.compile(
    r"""(password|passwd|passphrase|secret|credential)s?(_|$)
      | (token|(api|access|private|license)_?keys?|authorization|cookie|signature|webhook(_url)?)$
      | (^|_)(key|pwd|pw|auth|sig|pat|sas|dsn|(db|user|proxy|smtp|redis|admin)_pass)$ | ^pass$""",
    re.VERBOSE,
)
_HARMLESS_NAME = re.compile(
    r"""(^|_)(pad|eos|bos|unk|sep|cls|mask|stop|start|end|special|image|per)_token$
      | (^|_)(text|label|image|input|output|target|prompt|sort|metric|data)_key$""",
    re.VERBOSE,
)
_KNOWN_TOKEN = re.compile(
    r"""\b(dtf_(admin|lender|submitter)_\w+ | (hf|gh[pousr])_[A-Za-z0-9]{30,} | (github_pat|wandb_v1)_\w{20,}
         | (sk|glpat|xox[a-z])-[\w-]{20,} | (AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{30,} | eyJ[\w-]{8,}\.[\w-]+\.[\w-]*)
      | (?<=Bearer\ )[^\s'"]+ | (?<=Basic\ )[\w+/=]{12,} | (?<=hooks\.slack\.com/)[^\s'"]+
      | -----BEGIN[A-Z0-9\ ]*PRIVATE\ KEY[\s\S]*""",
    re.VERBOSE,
)
#: The user counts too, as a token often stands in that place.
_LOGIN_IN_URL = re.compile(r"""(?<=://)([^\s/'"]*|[^\s/:'"]*:(?!\d+/)[^\s@'"]*)@""")
#: `name=`, `"name": ` or `--name `, with a look at the value that follows.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?:(--[\w.-]+)\s+(?!--)|([\w-]+)["']?[ \t]*[=:][ \t]*)(?=("[^"]*"|'[^']*'|[^\s&;,'"})]+))"""
)
_OPTION = re.compile(r"(-{0,2}\+{0,2}[A-Za-z_][\w.-]*)(?:=(.*))?", re.DOTALL)
#: A variable with a shorter value may be a switch.
_SHORTEST_SECRET = 8


def is_secret_name(name: str) -> bool:
    """Whether a setting, option or variable of that name holds a secret, as `hfToken` and `--api-key` do."""
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def mask_text(text: str, command: Sequence[str] = ()) -> str:
    """Mask logins in URLs, tokens of known forms, and the values of secret names.

    The values of secret variables, and of the secret options in `command`, are masked wherever they appear.
    """
    for name, value in (*os.environ.items(), *_options(command)):
        if len(value) >= _SHORTEST_SECRET and value in text and name != "PWD" and is_secret_name(name):
            text = text.replace(value, MASK)
    text = _KNOWN_TOKEN.sub(MASK, _LOGIN_IN_URL.sub(f"{MASK}@", text))
    pieces, end = [], 0
    for match in _ASSIGNMENT.finditer(text):
        if match.start() >= end and is_secret_name(match[1] or match[2]):
            pieces += [text[end : match.start(3)], MASK]
            end = match.end(3)
    return "".join([*pieces, text[end:]]).encode(errors="replace").decode()  # A file's name may not be Unicode.


def mask_command(words: Sequence[str]) -> list[str]:
    """Mask a command's words, and the whole value of each option that has a secret name."""
    masked, awaits_secret = [], False
    for word in words:
        option = _OPTION.fullmatch(word)
        is_secret = option is not None and is_secret_name(option[1])
        if awaits_secret and not word.startswith("--"):
            masked.append(MASK)
        elif option and is_secret and option[2] is not None:
            masked.append(f"{option[1]}={MASK}")
        else:
            masked.append(mask_text(word))
        awaits_secret = is_secret and word.startswith("-") and "=" not in word
    return masked


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The name and the value of each `--name value` and `name=value`."""
    for word, following in pairwise([*words, ""]):
        if (option := _OPTION.fullmatch(word)) and option[2] is not None:
            yield option[1], option[2]
        elif option and word.startswith("-") and not following.startswith("--"):
            yield option[1], following
