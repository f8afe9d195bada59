"""vLLM takes the tensors that Corral makes, and its caches tell images apart."""

from tests.support.corral import content
from tests.support.pictures import about


def colour_of(router, *colours):
    return content(router.chat("seer", messages=about(*colours), temperature=0, max_tokens=4)).strip(" .").lower()


def test_each_image_is_seen(router):
    assert [colour_of(router, colour) for colour in ("red", "blue")] == ["red", "blue"]


def test_a_second_image_is_seen_after_a_cached_one(router):
    assert colour_of(router, "red", "red") == "red"
    assert colour_of(router, "red", "green") == "green"
