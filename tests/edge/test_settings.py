"""What is refused at start."""

import ssl
import subprocess
import textwrap
from datetime import UTC, datetime

import click
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from corral.app.cli import serve
from corral.app.commands.client import Client
from corral.app.settings import Settings
from corral.app.tls import Certificates
from corral.domain.address import Address
from corral.domain.errors import StartupError
from tests.edge.pki import client_flags, server_flags
from tests.support.processes import run_corral
from tests.support.programs import require_program


def settings(*arguments):
    return Settings.from_options(**serve.make_context("serve", list(map(str, arguments))).params)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--tls-cert-path a", "needs --tls-key-path"),
        ("--client-key-path a", "needs --client-cert-path"),
        ("--cors-allowed-origins * https://a.test", r"\* alone"),
        *(
            (f"--cors-allowed-origins {origin}", "not an origin")
            for origin in (
                "a.test",
                "null",
                "https://a.test/app",
                "https://*.a.test",
                "http://a,http://b",
                "http://a:99999",
            )
        ),
        *((f"--root-path {path}", "not a path") for path in ("corral", "//a.test", "/a/../b", "/a;b", "/a?b", "/é")),
    ],
)
def test_a_bad_flag_is_refused(arguments, cause):
    with pytest.raises(click.BadParameter, match=cause):
        settings(*arguments.split())


def test_origins_and_the_root_path_are_spelt_as_browsers_do():
    given = settings("--cors-allowed-origins", "HTTPS://A.test:443/", "http://[::1]:443", "--root-path", "/a/b/")
    assert (given.cors_allowed_origins, given.root_path) == (("https://a.test", "http://[::1]:443"), "/a/b")
    assert settings("--root-path", "/").root_path == ""


@pytest.mark.parametrize("flags", [server_flags, client_flags])
def test_a_bad_file_is_refused_with_its_flag_and_the_cause(ca, flags, tmp_path):
    (chain, key), (_, other_key) = ca.issue("a.test"), ca.issue("a.test")
    locked, damaged = tmp_path / "locked", tmp_path / "damaged"
    loaded, encryption = (
        serialization.load_pem_private_key(key.read_bytes(), None),
        serialization.BestAvailableEncryption(b"x"),
    )
    locked.write_bytes(loaded.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption))
    damaged.write_bytes(chain.read_bytes()[:300] + key.read_bytes()[:100])
    (der := tmp_path / "der").write_bytes(ssl.PEM_cert_to_DER_cert(ca.path.read_text()))
    (upside_down := tmp_path / "upside-down").write_bytes(ca.path.read_bytes() + chain.read_bytes())
    for pair, cause in [
        ((tmp_path / "none", key), "-cert-path .*none cannot be read: No such file"),
        ((chain, tmp_path), "-key-path .* cannot be read: Is a directory"),
        ((key, chain), "-cert-path .* holds no PEM certificate"),
        ((damaged, key), "-cert-path .* holds a damaged certificate"),
        ((chain, chain), "-key-path .* holds no PEM private key"),
        ((chain, damaged), "-key-path .* holds a damaged private key"),
        ((der, key), "-cert-path .* is DER or PKCS #12"),
        ((upside_down, key), "-cert-path .* must begin with the certificate of .*-key-path"),
        ((chain, locked), "-key-path .* passphrase"),
        ((chain, other_key), "-key-path .* is not the key of .*-cert-path"),
        (ca.issue("a.test", not_after=datetime(2020, 1, 2, tzinfo=UTC)), "expired on 2020-01-02"),
        (ca.issue("a.test", not_before=datetime(2200, 1, 2, tzinfo=UTC)), "not valid until 2200-01-02"),
    ]:
        with pytest.raises(StartupError, match=cause):
            Certificates(settings(*flags(pair)))


def test_one_file_may_hold_both_the_certificate_and_its_key(tmp_path):
    trustme.CA().issue_cert("a.test").private_key_and_cert_chain_pem.write_to_path(both := tmp_path / "both.pem")
    assert Certificates(settings(*server_flags((both, both)), *client_flags((both, both)))).server


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), id="Notepad"),
        pytest.param(lambda text: text.encode("utf-16"), id="PowerShell"),
        pytest.param(lambda text: textwrap.indent(text, "  ").encode(), id="copied from YAML"),
        pytest.param(lambda text: text.replace("-----\n-----", "-" * 10).encode(), id="joined with no line break"),
    ],
)
def test_files_are_taken_as_people_save_them(ca, save):
    chain, key = ca.issue("a.test")
    for path in (chain, key):
        path.write_bytes(save(path.read_text()))
    assert Certificates(settings(*server_flags((chain, key)), *client_flags((chain, key)), "--ca-cert-paths", chain))
    assert Client("https://a.test", None, False, str(chain))


def test_an_rsa_pss_key_stays_one(tmp_path):
    pair, openssl = (tmp_path / "cert", tmp_path / "key"), require_program("openssl", "apt-get install openssl")
    options = ["-x509", "-newkey", "rsa-pss", "-nodes", "-subj", "/CN=a.test", "-out", pair[0], "-keyout", pair[1]]
    subprocess.run([openssl, "req", *options], check=True, capture_output=True)
    assert Certificates(settings(*server_flags(pair))).server


def test_the_printed_address_is_one_that_the_certificate_names(ca):
    server = Certificates(settings(*server_flags(ca.issue("*.a.test", "llm.test", "localhost")))).server
    named = {host: server.named(Address("https", host, 1)).host for host in ("0.0.0.0", "127.0.0.1", "192.0.2.1")}
    assert named == {"0.0.0.0": "llm.test", "127.0.0.1": "localhost", "192.0.2.1": "192.0.2.1"}


def test_the_process_ends_with_one_line(ca, tmp_path):
    _, key = ca.issue("a.test")
    for arguments, line in [
        (("--ca-cert-paths", ca.path, key), f"--ca-cert-paths {key} holds no PEM certificate"),
        (("--root-path", "/workers/a"), "--root-path cannot start with /workers, since Corral's own routes do"),
    ]:
        result = run_corral("serve", "--port", 0, "--data-dir", tmp_path, *arguments)
        assert (result.returncode, result.stderr) == (1, f"Error: {line}\n")
