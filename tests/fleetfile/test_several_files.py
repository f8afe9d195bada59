"""A fleet in several documents, files and folders."""

import pytest

from corral.app import fleet_paths
from corral.domain.errors import InvalidRequest
from corral.fleetfile.format import File
from corral.fleetfile.problems import InvalidFleet
from corral.fleetfile.reading import read_file, read_files

A = b"pools: {chat: {workers: ['http://a:1']}}\nnotifications: [{name: a, url: 'http://a'}]\n"
B = b"pools: {chat: {workers: ['http://b:1']}}\nnotifications: [{name: b, url: 'http://b'}]\nmodels: {m: {}}\n"


def test_documents_and_files_add_up():
    for desired in (read_file(b"---\n" + A + b"---\n" + B + b"---\n"), read_files([File("a", A), File("b", B)])):
        assert [worker.spec.url for worker in desired.workers.values()] == ["http://a:1", "http://b:1"]
        assert (list(desired.notifications), list(desired.models), desired.problems) == (["a", "b"], ["m"], [])


def test_what_is_given_twice_names_both_files():
    problems = list(map(str, read_files([File("one.yaml", B), File("two.yaml", B)]).problems))
    assert len(problems) == 3 and all(problem.startswith("two.yaml, line") for problem in problems)
    assert sum("(one.yaml, line" in problem for problem in problems) == 2


@pytest.mark.parametrize("content", [b"", b"a: [", b"\xff\xfd a", b"a: *b"])
def test_a_file_that_cannot_be_read_is_named(content):
    with pytest.raises(InvalidFleet, match=r"^bad\.yaml"):
        read_files([File("good.yaml", A), File("bad.yaml", content)])


def test_a_folder_is_read_at_any_depth_and_each_file_once(tmp_path):
    for name in ("b.YML", "a/deep.json", "notes.md", ".git/config.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert [file.content for file in fleet_paths.read([tmp_path, tmp_path / "b.YML"])] == [b"a/deep.json", b"b.YML"]
    (tmp_path / "empty").mkdir()
    with pytest.raises(InvalidRequest, match="has no file"):
        fleet_paths.read([tmp_path / "empty"])


def test_the_limits_hold_for_all_files_together(tmp_path):
    with pytest.raises(InvalidFleet, match="together are larger than 5 MB"):
        read_files([File(name, b"#" * 3_000_000) for name in "ab"])
    for number in range(1001):
        (tmp_path / f"{number}.yaml").touch()
    with pytest.raises(InvalidRequest, match="at most 1000 files"):
        fleet_paths.read([tmp_path])
