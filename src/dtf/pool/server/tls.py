"""The server's certificate: the user's, or one that it makes itself."""

import datetime
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dtf.errors import UsageError
from dtf.pool.data_dir import write_secret
from dtf.pool.tokens import fingerprint_of

NAME = "tls.pem"


def own_certificate(data_dir: Path) -> Path:
    """The path of a self-signed certificate with its key, made on first use.

    It names no host and never expires, since members know it by its fingerprint.
    """
    if not (data_dir / NAME).exists():
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "dtf pool")])
        since, until = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
        builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), since, until)
        pem = serialization.Encoding.PEM
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        write_secret(data_dir / NAME, builder.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    return data_dir / NAME


def fingerprint(certificate: Path, key: Path | None) -> str:
    """The certificate's fingerprint, after checking that the certificate and the key belong together."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        first = x509.load_pem_x509_certificates(certificate.read_bytes())[0]
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{certificate} and {key or 'the key in it'} cannot be used: {error}. "
            "Give --cert a chain in PEM, and --key its key with no password."
        ) from None
    return fingerprint_of(first.public_bytes(serialization.Encoding.DER))
