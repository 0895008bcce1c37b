"""Loads a page in a sandbox's browser, and leaves a screenshot in the sandbox's workspace.

It needs `pip install playwright`, and no browser on the host.
"""

import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

from sandctl import SandboxManager

with SandboxManager(Path(__file__).with_name("sandctl.yaml")) as manager, sync_playwright() as playwright:
    box = manager.get_or_create()
    with box.browser() as browser:
        page = playwright.chromium.connect_over_cdp(browser.cdp_url).contexts[0].pages[0]
        response = page.goto(sys.argv[1] if len(sys.argv) > 1 else "https://example.org")
        box.write_file("page.png", page.screenshot())
        print(
            f"{response and response.status} {page.title()!r}; get the picture with `sandctl cp :page.png .`"
        )
