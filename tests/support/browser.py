"""The UI in Chromium."""

import os
import shutil
import signal
from contextlib import contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.support.programs import require_program

PHONE = {"width": 375, "height": 700}


@contextmanager
def chromium(playwright):
    """Killed at the end. Asked to close a page or itself, Chromium now and then never answers."""
    # The headless shell is the same engine, and takes half the CPU time.
    program = shutil.which("chromium-headless-shell") or require_program("chromium", "apt-get install chromium")
    browser = playwright.chromium.launch(executable_path=program)
    processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    pid = next(process["id"] for process in processes if process["type"] == "browser")
    try:
        yield browser
    finally:
        os.kill(pid, signal.SIGKILL)


class Tab:
    """Notes each error in the console, and each script's exception, in `problems`."""

    def __init__(self, browser, url, context=None, **options):
        """Tabs of one `context` share cookies and connections, as one browser's windows do."""
        self.page = (context or browser.new_context(base_url=url, **options)).new_page()
        self.page.set_default_timeout(60_000)
        self.main = self.page.get_by_role("main")
        self.problems, self._allowed = [], []
        self.page.on("pageerror", lambda error: self.problems.append(str(error)))
        self.page.on("console", self._note)

    def _note(self, message):
        if message.type == "error" and not any(part in message.text for part in self._allowed):
            self.problems.append(f"{message.text} at {message.location['url']}")

    def allow_error(self, part):
        """Chromium logs every request that fails, even those that a test fails on purpose."""
        self._allowed.append(part)

    def leave(self):
        """In place of closing it."""
        self.page.evaluate("setTimeout(() => location.replace('about:blank'))")

    def sign_in(self, key):
        self.page.goto("/ui/sign-in")
        self.fill("Admin or viewer key", key)
        self.press("Sign in")
        self.sees_heading("Overview")
        return self

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def fill(self, label, value):
        self.field(label).fill(value)

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()
        self.page.wait_for_load_state()

    def follow(self, name):
        self.page.get_by_role("link", name=name, exact=True).first.click()
        self.page.wait_for_load_state()

    def confirm(self, name):
        self.page.get_by_role("dialog").get_by_role("button", name=name).click()

    def sees(self, words):
        expect(self.main).to_contain_text(words)
        self.page.wait_for_load_state()

    def is_told(self, words):
        expect(self.page.locator("#notices")).to_contain_text(words)

    def lacks(self, words):
        expect(self.main).not_to_contain_text(words)

    def sees_heading(self, words):
        expect(self.main.get_by_role("heading", level=1)).to_contain_text(words)
        self.page.wait_for_load_state()

    def check_accessibility(self):
        self.page.wait_for_load_state()
        violations = Axe().run(self.page).response["violations"]
        found = [(v["id"], v["nodes"][0]["html"]) for v in violations if v["impact"] in ("serious", "critical")]
        assert found == [], self.page.url
