"""Recognises private keys and logins, by a file's name or its contents, so that lenders are not sent them."""

import codecs
import os
import re
from pathlib import Path

_BACKUP = re.compile(r"(\.(bak|backup|old|orig|save)|~)+\Z")
#: Matches the end of a file's absolute path, in lower case and without a backup's suffix.
_PATH = re.compile(
    r"""/(
        id_(rsa|dsa|ecdsa|ed25519)(_sk)?
      | [^/]*\.(ppk|p12|pfx|jks|keystore|keytab|kdbx|env|tfstate|kubeconfig)
      | \.env(rc)?([._-][^/]*)?(/[^/]+)? | env\.(local|dev|development|staging|prod|production)
      | [._]?netrc | \.?git-credentials
      | \.(npmrc|pypirc|pgpass|my\.cnf|s3cfg|boto|dockercfg|htpasswd|terraformrc)
      | \.(vault-token|databrickscfg|comet\.config|modal\.toml|passwd-s3fs) | \.[a-z]+_history
      | kubeconfig | rclone\.conf | kaggle\.json | client_secret[^/]*\.json
      | \.?(credentials|secrets)(\.(json|ya?ml|toml|ini|csv|txt))?
      | \.?(hf|huggingface|wandb)[_.-]?(token|key|api[_-]?key)(\.txt)?
      | \.?huggingface/(token|stored_tokens) | \.kube/config | (\.docker/config|containers/auth)\.json
      | \.config/gh/hosts\.yml | \.dvc/config\.local | pypoetry/auth\.toml | \.git/(.+/)?config
      | (\.ssh|\.gnupg|\.aws|\.azure|\.config/gcloud)/.+
    )\Z""",
    re.VERBOSE | re.DOTALL,
)
_CERTIFICATE_OR_COMMENT = re.compile(rb"(?m)-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----|^#.*")
#: In a `.key` file: what is neither words nor text.
_KEY_MATERIAL = re.compile(r"(?a)(?=[\w+/-]{0,40}\d)[\w+/-]{20}|[\x00-\x08\ufffd]")
#: In an installer's settings any password counts. Elsewhere it may be an example, unless it looks random.
_INSTALLER_SETTINGS = ("pip.conf", "pip.ini", "uv.toml", ".condarc")
_URL_PASSWORD = re.compile(rb"://[^\s/:@]+:[^\s/@${][^\s/@]*@")
#: Each needs the secret itself, so that code which only handles keys and tokens still travels.
_CONTENTS = [
    re.compile(pattern)
    for pattern in (
        rb"\A\s*-----BEGIN [A-Z0-9 ]*PRIVATE KEY",
        rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+(?:[A-Za-z0-9+/]{40}|Proc-Type:|Version:|Comment:)",
        rb"\A(?:PuTTY-User-Key-File-|---- BEGIN SSH2 ENCRYPTED PRIVATE KEY)",
        rb"AGE-SECRET-KEY-1[0-9A-Z]{58}",
        rb'(?s)\A\s*\{(?=.*"type":\s*"(?:service_account|authorized_user)").*"(?:private_key|refresh_token)":',
        # A name in CamelCase may be as long as a token.
        rb"hf_(?![A-Z]{0,4}\d?(?:[A-Z][a-z]{2,})+[A-Z]{0,2}\b)(?=[a-z0-9]*[A-Z])(?=[A-Z0-9]*[a-z])[A-Za-z0-9]{34}\b",
        rb"WANDB_API_KEY\W{1,8}[0-9a-f]{40}\b",
        rb"api_key\W{1,8}[0-9a-f]{40}\b",
        rb"wandb\.login\((?:key=)?.[0-9a-f]{40}\b",
        rb"wandb_v1_\w{70}",
        rb"gh[pousr]_(?=[a-z0-9]*[A-Z])(?=[A-Z0-9]*[a-z])[A-Za-z0-9]{36}\b",
        rb"github_pat_\w{82}",
        rb"sk-(?:proj|svcacct|admin|ant)-(?=[\w-]{0,80}[a-z][A-Z])[\w-]{40}",
        rb"://[\w.%+-]+:(?=[\w-]*\d)(?=[\w-]*[a-z])[\w-]{20,}@",
        rb"DTF_JOB_SECRET\W{1,8}(?=[\w+/-]*\d)[\w+/-]{32}",
        rb"pypi-AgE[\w-]{50}",
        rb"secret_access_key\W{1,8}[A-Za-z0-9+/]{40}(?<!EXAMPLEKEY)",
        rb"SECRET_ACCESS_KEY\W{1,8}[A-Za-z0-9+/]{40}(?<!EXAMPLEKEY)",
        rb"dtf_(?:admin|lender|submitter)_[a-z2-7]{32}",
    )
]
#: The start of a binary private key: PKCS #1, PKCS #8 or SEC 1.
_DER_KEY = re.compile(rb"(?s)\x30(?:[\x00-\x7f]|\x81.|\x82..)\x02\x01(?:\x00\x02\x82|\x00\x30.\x06|\x01\x04[ 0B])")
#: A larger file is data. A key that a corpus happens to quote must not cost the job a shard.
_LARGEST_BYTES = 64 << 10
_SOURCE, _LARGEST_SOURCE_BYTES = (".py", ".ipynb", ".sh", ".bash", ".yaml", ".yml", ".toml"), 8 << 20


def holds_credentials(file: Path) -> bool:
    """Whether a file, or the file that a link leads to, is a private key or a login."""
    names = [_BACKUP.sub("", path.lower()) for path in (str(file.absolute()), os.path.realpath(file))]
    if any(map(_PATH.search, names)):
        return True
    is_pem, is_key = (any(name.endswith(suffix) for name in names) for suffix in (".pem", ".key"))
    if file.stat().st_size > (_LARGEST_SOURCE_BYTES if is_pem or names[0].endswith(_SOURCE) else _LARGEST_BYTES):
        return is_pem
    data = file.read_bytes().removeprefix(codecs.BOM_UTF8)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell writes text.
        data = data.decode("utf-16", "replace").encode()
    if is_pem and _CERTIFICATE_OR_COMMENT.sub(b"", data).strip():
        return True
    if is_key and _KEY_MATERIAL.search(data.decode(errors="replace")):
        return True
    if _DER_KEY.match(data) or (names[0].endswith(_INSTALLER_SETTINGS) and _URL_PASSWORD.search(data)):
        return True
    return b"\0" not in data and any(pattern.search(data) for pattern in _CONTENTS)
