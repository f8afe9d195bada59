import socket
import ssl

import grpc
import pytest
import trustme

from tests.support.corral import MODEL, content, routed_to
from tests.support.http_engine import answering
from tests.support.waiting import wait_for


def detected(corral, worker_id):
    worker = corral.worker(worker_id)
    return worker["runtime_type"], worker["engine_version"], worker["dp_size"]


def test_http_engines_are_told_apart_by_owner_or_by_their_own_routes(corral, http_engine):
    for kind, owned_by, expected in [
        ("vllm", "vllm", ("vllm", "0.11.0", None)),
        ("vllm", "acme", ("vllm", "0.11.0", None)),
        ("sglang", "sglang", ("sglang", "0.5.4", 2)),
        ("sglang", "acme", ("sglang", "0.5.4", 2)),
        ("old sglang", "acme", ("sglang", "0.4.1", 1)),
        ("generic", "nvidia", ("sglang", None, None)),
        ("llamacpp", "acme", ("llamacpp", "b7000", None)),
        ("generic", "acme", ("generic", None, None)),
    ]:
        assert detected(corral, corral.add(http_engine(kind, owned_by=owned_by).url)) == expected, (
            kind,
            owned_by,
        )


def test_a_server_that_answers_every_route_with_a_page_is_generic(corral, http_engine):
    engine = http_engine()
    for path in ("/version", "/server_info", "/get_server_info", "/props"):
        engine.routes[path] = answering(200, "<html>")
    assert detected(corral, corral.add(engine.url))[0] == "generic"


def test_a_runtime_in_the_spec_is_believed(corral, http_engine):
    assert detected(corral, corral.add(http_engine("vllm").url, runtime_type="generic"))[0] == "generic"


def test_tokenspeed_is_detected(corral, grpc_engine):
    worker_id = corral.add(grpc_engine().url)
    assert detected(corral, worker_id) == ("tokenspeed", "1.2", 4)
    assert corral.worker(worker_id)["models"][0]["context_length"] == 512


def test_a_grpc_server_of_another_kind_is_explained(corral, grpc_engine):
    engine = grpc_engine(started=False).start(with_service=False)
    assert corral.finish(corral.post_worker(engine.url), "failed")["error_code"] == "unsupported_engine"


def test_host_and_port_are_enough(corral, any_engine):
    engine = any_engine(api_key="key", started=False)
    accepted = corral.post_worker(engine.authority, api_key="key")
    corral.wait_worker(accepted["worker_id"], last_error="http, grpc, https, grpcs: cannot connect: connection refused")
    engine.start()
    corral.finish(accepted)
    assert routed_to(corral.chat()) == corral.worker(accepted["worker_id"])["resolved_url"] == engine.url


def test_an_ipv6_address_works(corral, any_engine):
    try:
        engine = any_engine(host="::1")
    except (OSError, socket.gaierror):
        pytest.skip("this machine has no IPv6 loopback")
    corral.add(engine.url)
    assert content(corral.chat()) == engine.answer


def test_a_path_prefix_and_a_pasted_base_url_work(corral, http_engine):
    engine = http_engine(prefix="/team/a")
    corral.add(f"{engine.url}/v1/")
    assert corral.chat().ok
    assert engine.requests[0].path == "/team/a/v1/chat/completions"


def test_tls_is_spoken_and_certificates_are_checked(start_corral, http_engine, grpc_engine, tmp_path):
    def engines(authority, model):
        certificate = authority.issue_cert("127.0.0.1")
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        certificate.configure_cert(context)
        pair = (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes())
        return http_engine(models=[model], tls=context), grpc_engine(model, tls=grpc.ssl_server_credentials([pair]))

    trusted, roots = trustme.CA(), tmp_path / "roots.pem"
    trusted.cert_pem.write_to_path(roots)
    corral = start_corral(env={"SSL_CERT_FILE": roots, "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": roots})
    for model, spelling in [("with-scheme", "url"), ("without", "authority")]:
        pair = engines(trusted, model)
        for engine in pair:
            corral.add(getattr(engine, spelling))
        assert {routed_to(corral.chat(model)) for _ in range(4)} == {engine.url for engine in pair}
    for engine in engines(trustme.CA(), "untrusted"):
        worker_id = corral.post_worker(engine.url)["worker_id"]
        reason = wait_for(lambda worker_id=worker_id: corral.worker(worker_id)["last_error"])
        assert "certificate" in reason.lower()


def test_a_wrong_scheme_is_hinted_at(corral, grpc_engine):
    worker_id = corral.post_worker(f"http://{grpc_engine().authority}")["worker_id"]
    wait_for(lambda: "is the URL's scheme right" in (corral.worker(worker_id)["last_error"] or ""))


def test_an_engine_with_no_health_route_is_probed_by_its_model_list(corral, http_engine):
    engine = http_engine()
    engine.routes["/health"] = answering(404)
    corral.add(engine.url)
    assert corral.chat().ok


def test_every_served_name_is_routed(corral, http_engine):
    names = ["base", "/weights/base", "org/adapter"]
    corral.add(http_engine("vllm", names).url)
    assert sorted(corral.model_names()) == sorted(names)
    assert [corral.chat(name).json()["model"] for name in names] == names


def test_the_spec_can_choose_or_rename_models(corral, http_engine):
    corral.add(http_engine(models=["a", "b"]).url, models=[{"id": "b", "aliases": ["bee"]}])
    corral.add(http_engine(models=["/weights/x.gguf"]).url, models=[{"id": "x"}])
    unlisting = http_engine()
    unlisting.routes["/v1/models"] = answering(404)
    corral.add(unlisting.url, models=[{"id": MODEL}])
    assert sorted(corral.model_names()) == ["b", "bee", MODEL, "x"]
    assert [corral.chat(name).json()["model"] for name in ("bee", "x", MODEL)] == [
        "b",
        "/weights/x.gguf",
        MODEL,
    ]
