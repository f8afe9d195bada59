"""The same requests through the real SMG and through Corral, to the same scripted engines."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from tokenizers import Tokenizer

from tests.support.grpc_engine import KINDS, GrpcEngine
from tests.support.processes import ROOT
from tests.support.smg import Smg

from .cases import CASES, EMBEDDERS, PARSED, PARSER_MODELS, PLAIN, TOOL_TEMPLATE
from .differences import DECLARED, Difference
from .outcomes import outcome

MODELS = {kind: kind for kind in KINDS} | EMBEDDERS | dict.fromkeys([PLAIN, *PARSER_MODELS], "tokenspeed")
#: So that a busy machine changes nothing.
NO_TIMERS = ("--disable-retries", "--disable-circuit-breaker", "--disable-health-check", "--disable-load-monitoring")


@pytest.fixture(scope="module")
def tool_model(tiny_model, tmp_path_factory):
    """The tiny model, with a template for tools, and their markers as single tokens, as real models have them."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("smg") / "model")
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(re.findall(r"<[|｜][^>]+>", "".join(PARSED.values())))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def differences(shared_corral, tiny_model, tool_model):
    with ExitStack() as stack:
        smg = Smg("--enable-igw", "--policy", "round_robin", *NO_TIMERS)
        stack.callback(smg.kill)
        engines, jobs = [], []
        for model, kind in MODELS.items():
            engine = GrpcEngine(tiny_model if model == PLAIN else tool_model, model, kind=kind)
            stack.callback(engine.close)
            vars(engine).update(context_length=2048, cached_tokens=2, chunk_size=3, dp_size=1)
            vars(engine).update(is_generation=model not in EMBEDDERS, tokenizer_path=str(engine.folder))
            engines.append(engine.start())
            models = [{"id": model, "tool_parser": PARSER_MODELS.get(model, "qwen"), "reasoning_parser": "qwen3"}]
            # With a local folder, SMG has no reason to ask the hub.
            smg.post_worker(engine.url, models=models, labels={"tokenizer_path": engine.tokenizer_path})
            jobs.append(shared_corral.post_worker(engine.url, models=models))
        smg.wait_models(MODELS)
        for job in jobs:
            shared_corral.finish(job)
        with ThreadPoolExecutor(len(KINDS)) as pool:
            found = pool.map(lambda engine: list(compare(smg, shared_corral, engine)), engines)
            return [difference for some in found for difference in some]


def compare(smg, corral, engine):
    for name, case in CASES.items():
        if engine.model not in case.models:
            continue
        engine.answer = case.answer
        for mode, body in case.bodies(engine.model).items():
            theirs, ours = (send(router, engine, case.path, body) for router in (smg, corral))
            if theirs["status"] == ours["status"] != 200:  # agreeing to fail would prove little
                assert name.startswith("bad-") or (engine.kind, ours["status"]) == ("mlx", 400), (name, theirs, ours)
            fields = theirs.keys() | ours.keys() if theirs["status"] == ours["status"] else ["status"]
            for field in sorted(fields):
                if theirs.get(field) != ours.get(field):
                    yield Difference(f"{name} {engine.model} {mode}", field, theirs.get(field), ours.get(field))


def send(router, engine, path, body):
    engine.seen.clear()
    engine.embedded.clear()
    return outcome(router.request("POST", path, body), engine)


def test_the_routers_differ_exactly_as_declared(differences):
    rules = [rule for rules in DECLARED.values() for rule in rules]
    problems = [f"Not declared: {found}" for found in differences if not any(rule.covers(found) for rule in rules)]
    problems += [f"No longer occurs: {rule}" for rule in rules if not any(map(rule.covers, differences))]
    assert not problems, "\n".join(problems)


def test_the_docs_list_the_declared_differences():
    assert set(re.findall(r"^\| \*\*(.+?)\*\*", (ROOT / "docs/smg.md").read_text(), re.MULTILINE)) == set(DECLARED)
