"""The certificates that the settings name: loaded at start, and again whenever their files change."""

import asyncio
import logging
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path

import aiohttp

from corral.app.options import flag_of
from corral.app.settings import Settings
from corral.domain.address import Address, is_loopback
from corral.domain.errors import StartupError
from corral.transport.certificates import KeyPair, PemFile
from corral.transport.tls import ClientTls

log = logging.getLogger(__name__)


class ServerTls:
    """The certificate of Corral's own port."""

    context: ssl.SSLContext
    key_pair: KeyPair

    def load(self, chain: PemFile, key: PemFile) -> None:
        key_pair, context = KeyPair(chain, key, "serverAuth"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_alpn_protocols(["http/1.1"])
        key_pair.load_into(context)
        self.key_pair, self.context = key_pair, context

    def named(self, address: Address) -> Address:
        """The address under a name that clients can verify, where the certificate has one for it."""
        hosts = [host for host in self.key_pair.hosts if "*" not in host]
        if is_loopback(address.host):
            hosts = [host for host in hosts if host == "localhost"] if address.host not in hosts else []
        elif address.host not in ("0.0.0.0", "::"):
            hosts = []
        return Address(address.scheme, hosts[0], address.port) if hosts else address


class _WatchedFiles:
    """Files that are loaded together. Contents are compared, since a mounted Secret changes by a symlink's swap."""

    def __init__(self, paths: Sequence[tuple[str, Path]], load: Callable[..., None]) -> None:
        self._paths = paths
        self._load = load
        self._problem: str | None = None
        self._failures = 0
        self._loaded = self._read()
        load(*self._loaded)

    def reload(self) -> None:
        try:
            if (files := self._read()) != self._loaded:
                self._load(*files)
                self._loaded = files
                log.info("Reloaded %s", ", ".join(str(file.path) for file in files))
            self._problem = None
        except StartupError as error:
            self._failures = self._failures + 1 if str(error) == self._problem else 1
            self._problem = str(error)
            # The first failure may be a renewal that has written only one of its files so far.
            if self._failures == 2:
                log.warning("The previous certificates stay in use: %s", error)

    def _read(self) -> list[PemFile]:
        return [PemFile.read(flag_of(name), path) for name, path in self._paths]


class Certificates:
    """Raises StartupError for a file that cannot be used."""

    def __init__(self, settings: Settings) -> None:
        self.server: ServerTls | None = None
        self.client = ClientTls()
        self._watched: list[_WatchedFiles] = []
        if settings.tls_cert_path and settings.tls_key_path:
            self.server = ServerTls()
            pair = [("tls_cert_path", settings.tls_cert_path), ("tls_key_path", settings.tls_key_path)]
            self._watched.append(_WatchedFiles(pair, self.server.load))
        paths = [("ca_cert_paths", Path(path)) for path in settings.ca_cert_paths]
        self._ca_count = len(paths)
        if settings.client_cert_path and settings.client_key_path:
            paths += [("client_cert_path", settings.client_cert_path), ("client_key_path", settings.client_key_path)]
        if paths:
            self._watched.append(_WatchedFiles(paths, self._load_client))

    async def reload(self) -> None:
        for files in self._watched:
            await asyncio.to_thread(files.reload)

    def router_verifiers(self) -> list[aiohttp.Fingerprint | ssl.SSLContext]:
        """Ways to trust a router of this fleet: it has this process's certificate, or one for its own address."""
        assert self.server
        return [aiohttp.Fingerprint(self.server.key_pair.sha256), self.client.context("https")]

    def _load_client(self, *files: PemFile) -> None:
        authorities, pair = files[: self._ca_count], files[self._ca_count :]
        ca_pem = b"".join(file.certificates_pem() for file in authorities)
        self.client.load(ca_pem, KeyPair(pair[0], pair[1], "clientAuth") if pair else None)
