"""The control plane's REST API."""

import json
from typing import Any

import aiohttp

TIMEOUT_SECS = 5


class Unavailable(Exception):
    """No answer, or one that says to try later."""


class Refused(Exception):
    def __init__(self, status: int, message: str, body: Any = None) -> None:
        super().__init__(message)
        self.status = status
        self.body: dict[str, Any] = body if isinstance(body, dict) else {}


class Client:
    def __init__(self, url: str, admin_key: str | None) -> None:
        self.url = url
        self._headers = {"Authorization": f"Bearer {admin_key}"} if admin_key else {}

    async def call(self, method: str, path: str, field: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """The answer, which has `field` if it came from Corral."""
        status, answer = await self._send(method, path, body)
        if status >= 500 or status in (408, 429):
            raise Unavailable(_explain(status, answer))
        if status == 401:
            problem = "the admin key is wrong" if self._headers else "it needs its admin key"
            raise Refused(status, f"{problem} (401); set CORRAL_ADMIN_KEY")
        if status >= 300 or not isinstance(answer, dict) or field not in answer:
            raise Refused(status, _explain(status, answer), answer)
        return answer

    async def _send(self, method: str, path: str, body: dict[str, Any] | None) -> tuple[int, Any]:
        try:
            # A connection for each call: calls are few, and none then fails on one that has gone stale.
            async with aiohttp.request(
                method,
                self.url + path,
                json=body,
                headers=self._headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECS),
            ) as response:
                content = await response.read()
        except TimeoutError:
            raise Unavailable(f"no answer in {TIMEOUT_SECS} s") from None
        except aiohttp.ClientResponseError:
            raise Unavailable("its answer is not HTTP") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Unavailable(str(error) or type(error).__name__) from None
        try:
            return response.status, json.loads(content)
        except ValueError:
            return response.status, None


def _explain(status: int, answer: Any) -> str:
    try:
        return f"{answer['error']['message']} ({status})"
    except (KeyError, TypeError):
        return f"it answered {status}, and not as Corral's API does"
