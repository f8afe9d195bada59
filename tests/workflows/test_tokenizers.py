import sqlite3
from contextlib import closing

from tests.support.corral import MODEL, content, steps
from tests.support.reference import SMOLLM


def source(corral, engine, **spec):
    job = corral.finish(corral.post_worker(engine.url, **spec))
    return steps(job)["load_tokenizer"]["output"][MODEL]["source"]


def prompt(engine):
    return engine.tokenizer.decode(list(engine.requests[-1].tokenized.input_ids), skip_special_tokens=False)


def test_it_comes_from_the_worker_and_is_stored_once(corral, grpc_engine):
    assert [source(corral, grpc_engine()) for _ in range(2)] == ["worker", "worker"]
    with closing(sqlite3.connect(corral.data_dir / "corral.db")) as connection:
        assert connection.execute("SELECT count(*) FROM tokenizers").fetchone() == (1,)


def test_it_comes_from_a_local_folder(corral, grpc_engine, tiny_model):
    engine = grpc_engine()
    engine.serves_tokenizer, engine.tokenizer_path = False, str(tiny_model)
    assert source(corral, engine) == "folder"
    assert content(corral.chat()) == engine.answer


def test_it_comes_from_the_hub(corral, grpc_engine):
    engine = grpc_engine()
    engine.serves_tokenizer, engine.tokenizer_path = False, SMOLLM
    assert source(corral, engine) == "hub"
    assert corral.chat().json()["usage"]["prompt_tokens"] == 31


def test_a_damaged_download_fails_with_both_causes_and_a_path_mends_it(corral, grpc_engine, tiny_model):
    engine = grpc_engine()
    engine.checksum = "0" * 64
    accepted = corral.post_worker(engine.url)
    failure = corral.finish(accepted, "failed")["error"]
    assert "does not match its checksum" in failure and "/nowhere/weights: no such folder" in failure

    spec = {"url": engine.url, "models": [{"id": MODEL, "tokenizer_path": str(tiny_model)}]}
    corral.finish(corral.accept("PUT", accepted["location"], spec))
    assert content(corral.chat()) == engine.answer


def test_the_spec_can_replace_the_chat_template(corral, grpc_engine, tmp_path):
    (tmp_path / "mine.jinja").write_text("file: {{ messages[0].content }}")
    for name, template in [
        ("inline", "inline: {{ messages[0].content }}"),
        ("file", str(tmp_path / "mine.jinja")),
    ]:
        engine = grpc_engine(name)
        corral.add(engine.url, models=[{"id": name, "chat_template": template}])
        assert corral.chat(name).ok
        assert prompt(engine) == f"{name}: Hello"
    broken = corral.post_worker(grpc_engine().url, models=[{"id": MODEL, "chat_template": "{% if"}])
    assert "does not compile" in corral.finish(broken, "failed")["error"]
