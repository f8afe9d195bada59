"""The UI as a browser without scripts sees it."""

import html
import re

import requests


class Visitor:
    def __init__(self, corral):
        self._url, self._session = corral.url, requests.Session()
        self.cookies = self._session.cookies

    @property
    def csrf(self):
        page = self.get("/ui/sign-in").text + self.get("/ui/workers/add").text
        return re.search(r'name="csrf" value="(\w+)"', page)[1]

    def get(self, path):
        return self._session.get(self._url + path, timeout=60)

    def post(self, path, files=None, **fields):
        return self._session.post(self._url + path, {"csrf": self.csrf} | fields, files=files, timeout=60)

    def sign_in(self, key):
        assert self.post("/ui/sign-in", key=key).status_code == 200
        return self


def text(response):
    """The words of a page."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def field_errors(response):
    found = re.findall(r'id="about-(\w+)">\s*<p class="error">.*?<span>(.*?)</span>', response.text, re.DOTALL)
    return {name: html.unescape(message) for name, message in found}


def field_value(response, name):
    return html.unescape(re.search(rf'name="{name}"[^>]* value="([^"]*)"', response.text)[1])
