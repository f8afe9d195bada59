"""A private CA, with its files on disk."""

import ssl
import uuid

import grpc
import trustme


class Authority:
    def __init__(self, folder):
        self._folder, self._ca = folder, trustme.CA()
        self.path = self._write(self._ca.cert_pem.bytes())

    def issue(self, *hosts, **options):
        """The paths of a certificate and its key. It comes from an intermediate CA, so its whole chain is needed."""
        issued = self._ca.create_child_ca().issue_cert(*hosts, **options)
        chain = b"".join(blob.bytes() for blob in issued.cert_chain_pems)
        return self._write(chain), self._write(issued.private_key_pem.bytes())

    def client_context(self):
        return ssl.create_default_context(cafile=self.path)

    def http_server(self, clients, host="127.0.0.1", **options):
        """Requires a client certificate from the authority `clients`."""
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=clients.path)
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(*self.issue(host, **options))
        return context

    def grpc_server(self, clients, host="127.0.0.1", **options):
        chain, key = (path.read_bytes() for path in self.issue(host, **options))
        return grpc.ssl_server_credentials([(key, chain)], clients.path.read_bytes(), require_client_auth=True)

    def _write(self, content):
        path = self._folder / f"{uuid.uuid4()}.pem"
        path.write_bytes(content)
        return path


def server_flags(pair):
    return "--tls-cert-path", pair[0], "--tls-key-path", pair[1]


def client_flags(pair):
    return "--client-cert-path", pair[0], "--client-key-path", pair[1]
