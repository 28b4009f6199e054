"""OPC UA application instance certificates (OPC 10000-6, section 6.2.2)."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Self

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from machinear.core import InputError

_PEM_MARKER = b"-----BEGIN"
_VALIDITY = timedelta(days=3650)  # Renewal needs every client to trust the new certificate.
_CLOCK_SKEW = timedelta(days=1)  # A client whose clock is behind must accept a new certificate.
_KEY_BITS = 2048  # Accepted by every security policy that the server offers.
_MAX_NAME_LENGTH = 64  # X.509's limit on an Organization Name.


def read_certificate(path: Path, config_key: str) -> bytes:
    """Return a PEM or DER certificate as DER. An invalid file is reported under `config_key`."""
    try:
        data = path.read_bytes()
        load = x509.load_pem_x509_certificate if _PEM_MARKER in data else x509.load_der_x509_certificate
        return load(data).public_bytes(Encoding.DER)
    except OSError, ValueError:
        raise InputError(f"{config_key}: {path} cannot be read as a certificate, in PEM or DER.") from None


@dataclass(frozen=True, slots=True)
class Identity:
    """An application's certificate and private key, both as DER, and the application URI in the certificate."""

    certificate: bytes
    private_key: bytes
    uri: str

    @classmethod
    def read(cls, cert_file: Path, key_file: Path, config_key: str) -> Self:
        """Read a certificate and its key, each PEM or DER. Invalid files are reported under `config_key`."""
        certificate_der = read_certificate(cert_file, config_key)
        certificate = x509.load_der_x509_certificate(certificate_der)
        try:
            data = key_file.read_bytes()
            load = serialization.load_pem_private_key if _PEM_MARKER in data else serialization.load_der_private_key
            key = load(data, None)
        except OSError, ValueError, TypeError:
            raise InputError(f"{config_key}: {key_file} cannot be read as a private key with no password.") from None
        if not isinstance(key, rsa.RSAPrivateKey) or key.public_key() != certificate.public_key():
            raise InputError(f"{config_key}: {key_file} must be the RSA key of {cert_file}.")
        uris = []
        with suppress(x509.ExtensionNotFound):
            names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            uris = names.get_values_for_type(x509.UniformResourceIdentifier)
        if not uris:
            raise InputError(f"{config_key}: OPC UA needs a URI among the alternative names of {cert_file}.")
        return cls(certificate_der, key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption()), uris[0])

    @classmethod
    def load_or_create(cls, directory: Path, host: str) -> Self:
        """Return the identity in `directory`, generated on first use for a server that listens on `host`."""
        cert_file = directory / "certificate.der"
        key_file = directory / "key.pem"
        if not (cert_file.exists() and key_file.exists()):
            key = rsa.generate_private_key(65537, _KEY_BITS)
            certificate = _build_certificate(key, host)
            directory.mkdir(exist_ok=True)
            with open(key_file, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
            cert_file.write_bytes(certificate.public_bytes(Encoding.DER))
        return cls.read(cert_file, key_file, "opcua")


def _build_certificate(key: rsa.RSAPrivateKey, host: str) -> x509.Certificate:
    """Return a self-signed certificate. asyncua's generator is not used, since it sets the cA flag."""
    hostname = socket.gethostname().encode("idna").decode()
    subject = x509.Name([
        x509.NameAttribute(NameOID.COMMON_NAME, "machinear"),
        x509.NameAttribute(NameOID.ORGANIZATION_NAME, hostname[:_MAX_NAME_LENGTH]),
    ])  # fmt: skip
    names = [x509.UniformResourceIdentifier(f"urn:{hostname}:machinear"), x509.DNSName(hostname), *_list_names(host)]
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=True,
        key_encipherment=True,
        data_encipherment=True,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    now = datetime.now(UTC)
    public_key = key.public_key()
    builder = x509.CertificateBuilder(
        subject, subject, public_key, x509.random_serial_number(), now - _CLOCK_SKEW, now + _VALIDITY
    )
    for extension in (
        x509.SubjectAlternativeName(dict.fromkeys(names)),
        x509.SubjectKeyIdentifier.from_public_key(public_key),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(public_key),
        x509.BasicConstraints(ca=False, path_length=None),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]),
        usage,
    ):
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(key, hashes.SHA256())


def _list_names(host: str) -> list[x509.GeneralName]:
    """Return the names under which clients can reach a server that listens on `host`."""
    names: list[x509.GeneralName] = []
    try:
        addresses = [ip_address(host or "0.0.0.0")]
    except ValueError:
        names.append(x509.DNSName(host.encode("idna").decode()))
        addresses = [ip_address(info[4][0]) for info in socket.getaddrinfo(host, None)]
    if addresses[0].is_unspecified:
        addresses = [
            ip_address(entry.address.partition("%")[0])
            for entries in psutil.net_if_addrs().values()
            for entry in entries
            if entry.family in (socket.AF_INET, socket.AF_INET6)
        ]
    return names + [x509.IPAddress(address) for address in addresses]
