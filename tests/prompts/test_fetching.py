"""Fetching images. Every connection here goes to a server that the test starts."""

import asyncio
import ssl
from contextlib import closing

import pytest
import trustme
from aiohttp import web

from corral.domain.errors import InvalidRequest
from corral.multimodal import fetch
from tests.prompts.vision import noise, part, saved, user
from tests.support.ports import HeldPort

FILE = saved(noise(9, 9))


class Site:
    def __init__(self):
        self.requests = []

    async def handle(self, request):
        self.requests.append(request)
        match request.path.split("/")[1:]:
            case ["image"]:
                return web.Response(body=FILE, headers={"Set-Cookie": "visitor=1"})
            case ["to"]:
                raise web.HTTPFound(request.query["url"])
            case ["hops", count]:
                raise web.HTTPFound(f"/hops/{int(count) - 1}" if count != "1" else "/image")
            case ["page"]:
                return web.Response(text="<html>")
            case ["endless" | "stalled" | "cut" | "announced" as kind]:
                response = web.StreamResponse()
                response.content_length = {"cut": 100, "announced": 1 << 40}.get(kind)
                await response.prepare(request)
                while kind == "endless":
                    await response.write(b"x" * 4096)
                    await asyncio.sleep(0)
                if kind == "cut":
                    request.transport.close()
                await asyncio.Event().wait()
        raise web.HTTPNotFound


@pytest.fixture
async def new_site():
    runners = []

    async def start(host="127.0.0.1", tls=None):
        site = Site()
        runners.append(web.ServerRunner(web.Server(site.handle, handler_cancellation=True)))
        await runners[-1].setup()
        await web.TCPSite(runners[-1], host, 0, ssl_context=tls).start()
        site.port = runners[-1].addresses[0][1]
        site.url = f"{'https' if tls else 'http'}://{host}:{site.port}"
        return site

    yield start
    for runner in runners:
        await runner.cleanup()


async def refusal(reader, url):
    with pytest.raises(InvalidRequest) as raised:
        await reader.prompt(user("See", part(url)))
    assert raised.value.param == "messages[0].content[1]"
    return raised.value


async def test_a_url_is_fetched_once_for_a_request_and_with_no_cookie(new_reader, new_site):
    site, reader = await new_site(), new_reader(allow_private_image_urls=True)
    request_images = reader.new_request()
    # By name, since the client would take no cookie from a bare address anyway.
    image = part(f"http://localhost:{site.port}/image")
    for _attempt in range(2):
        prompt = await reader.prompt(user(image, image), request_images=request_images)
        assert [one.file for one in prompt.images] == [FILE, FILE]
    assert len(site.requests) == 1
    assert (await reader.image(f"HTTP://localhost:{site.port}/hops/3")).file == FILE
    assert not any("Cookie" in request.headers for request in site.requests)


async def test_a_local_address_is_refused_however_it_is_written(new_reader, new_site):
    site, reader = await new_site(), new_reader()
    for host in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "someone@127.0.0.1"):
        error = await refusal(reader, f"http://{host}:{site.port}/image")
        assert error.code == "image_url_not_allowed", host
        assert "--allow-private-image-urls" in error.message
    for host in ("2130706433", "127.1", "0x7f.0.0.1"):
        await refusal(reader, f"http://{host}:{site.port}/image")
    assert site.requests == []


async def test_a_redirect_to_a_private_address_is_refused(new_reader, new_site, monkeypatch):
    public, private, reader = await new_site(), await new_site("127.0.0.2"), new_reader()
    monkeypatch.setattr(fetch, "is_public", lambda host: host == "127.0.0.1")
    assert (await reader.image(f"{public.url}/to?url={public.url}/image")).file == FILE
    assert (await refusal(reader, f"{public.url}/to?url={private.url}/image")).code == "image_url_not_allowed"
    assert private.requests == []


def test_which_addresses_are_public():
    public = "8.8.8.8 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808"
    others = """0.0.0.0 10.1.2.3 100.64.0.1 127.9.9.9 169.254.1.1 172.16.0.1 192.168.0.1 198.18.0.1 224.0.0.1
        255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:a00:1:: 2001::1 fc00::1
        fe80::1%eth0 fec0::1 ff0e::1 localhost 127.1"""
    assert [host for host in f"{public} {others}".split() if fetch.is_public(host)] == public.split()


@pytest.mark.parametrize(
    ("path", "code", "words"),
    [
        ("/missing", "image_fetch_failed", "answered 404"),
        ("/hops/4", "image_fetch_failed", "more than 3 times"),
        ("/to?url=file:///picture.png", "image_fetch_failed", "not a valid http(s) URL"),
        ("/cut", "image_fetch_failed", "cut short"),
        ("/announced", "image_too_large", "100000 bytes"),
        ("/endless", "image_too_large", "100000 bytes"),
        ("/page", "invalid_image", "not a PNG"),
    ],
)
async def test_a_bad_answer_is_explained(new_reader, new_site, path, code, words):
    reader = new_reader(allow_private_image_urls=True, max_image_bytes=100_000, image_fetch_timeout_secs=60)
    error = await refusal(reader, (await new_site()).url + path)
    assert error.code == code
    assert words in error.message


async def test_a_slow_server_is_given_up(new_reader, new_site):
    reader = new_reader(allow_private_image_urls=True, image_fetch_timeout_secs=0.1)
    assert "more than 0.1 s" in (await refusal(reader, (await new_site()).url + "/stalled")).message


async def test_a_server_that_is_down_or_not_trusted_and_a_url_that_is_none(new_reader, new_site):
    reader, tls = new_reader(allow_private_image_urls=True), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    assert "TLS" in (await refusal(reader, (await new_site(tls=tls)).url + "/image")).message
    with closing(HeldPort()) as port:
        assert "cannot be reached" in (await refusal(reader, f"http://{port.authority}/")).message
    for url in ("http://", "http://[", "https://localhost:port/"):
        assert "not valid" in (await refusal(reader, url)).message
