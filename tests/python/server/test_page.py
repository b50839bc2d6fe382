"""The chat page, in headless Chromium, and what the server gives it."""

import re
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import Keys

from server.rig import prose, running, until
from sparse_kv.server import page
from sparse_kv.server.access import Access

MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
MARKDOWN = f"""## Title
Some **bold**, *slanted* and `a < b` text, with snake_case_name and 2 * 3 * 4.

1. first
   - inner
2. second

```html
{MARKUP}
```

| a | b |
|---|---|
| 1 | x \\| y |

> {MARKUP}

[safe](https://example.invalid/a) [unsafe](javascript:alert(1)) ![picture](https://example.invalid/p.png)"""


class Page:
    """The page of one server, as a user handles it."""

    def __init__(self, browser, server):
        self.browser = browser
        browser.get(server.url)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(x => x.textContent)"
        return self.browser.execute_script(script, selector)

    def shown(self, selector):
        return until(lambda: next((x for x in self.all(selector) if x.is_displayed()), None))

    def send(self, text):
        until(lambda: self.all("#model option"))
        self.shown("#prompt").send_keys(text, Keys.ENTER)

    def ask(self, text):
        """Returns the figures under the answer."""
        count = len(self.all(".answer"))
        self.send(text)
        until(lambda: len(self.all(".answer[aria-busy=false]")) > count)
        return self.texts(".figures")[-1]

    def add_file(self, path, data):
        path.write_bytes(data)
        self.all("#picker")[0].send_keys(str(path))


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"):
        options.add_argument(flag)
    path = shutil.which("chromedriver") or pytest.skip("needs chromedriver")
    with webdriver.Chrome(options, webdriver.ChromeService(path)) as driver:
        yield driver


def test_the_page_needs_no_key_and_only_its_own_origin_may_call():
    with running(access=Access("secret")) as server:
        for path in page.FILES:
            status, headers, _ = server.fetch(path)
            assert status == 200 and "default-src 'none'" in headers["Content-Security-Policy"]
        assert server.fetch("/", headers={"Host": "other.example"})[0] == 403
        assert server.fetch("/static/../page.py")[0] == 401
        for origin, status in ((server.url, 200), (f"{server.url}0", 403), ("http://127.0.0.1", 403)):
            assert server.fetch("/v1/models", headers={"Origin": origin, "X-Api-Key": "secret"})[0] == status
        assert server.fetch("/v1/models", headers={"Origin": server.url})[0] == 401


def test_return_progress_gives_the_prompts_progress_and_the_answers_timings(server):
    server.says("one two")
    request = {"model": "any", "messages": [{"role": "user", "content": prose(1500)}]}
    create, extra = server.openai.chat.completions.create, {"return_progress": True}
    first, *_, last = create(**request, stream=True, extra_body=extra)
    again = create(**request, extra_body=extra)
    total = again.usage.prompt_tokens
    assert (first.prompt_progress["total"], last.timings["prompt_n"]) == (total, total)
    assert (again.timings["cache_n"], again.timings["predicted_n"]) == (total - 1, again.usage.completion_tokens)
    assert 0 < last.timings["attended_share"] < 0.5 and not create(**request).model_extra


@pytest.mark.browser
def test_an_answer_is_markdown_with_folded_reasoning_and_markup_stays_text(browser, server):
    server.says(f"<think>{MARKUP}</think>{MARKDOWN}")
    (view := Page(browser, server)).ask(MARKUP)
    assert view.texts(".question p") == view.texts(".reasoning") == view.texts("pre") == [MARKUP]
    assert not view.all("details")[0].get_attribute("open") and view.texts("blockquote") == [MARKUP]
    assert view.texts(".text h3, .text strong, .text em, .text p code") == ["Title", "bold", "slanted", "a < b"]
    assert "snake_case_name and 2 * 3 * 4" in view.texts(".text p")[0]
    assert view.texts("ol > li > ul") == ["inner"] and view.texts("td") == ["1", "x | y"]
    assert view.texts(".text a") == ["safe", "picture"]
    assert browser.title == "sparse_kv" and not view.all("main img, main script") and not browser.get_log("browser")


@pytest.mark.browser
def test_a_file_shows_its_progress_and_is_cached_for_the_next_question(browser, server, tmp_path):
    server.says("Yes.")
    view, text = Page(browser, server), f"café\n{prose(1500)}"
    view.add_file(tmp_path / "<b>.txt", text.replace("\n", "\r\n").encode("utf-16"))
    assert view.shown("#files button").text == "<b>.txt ✕"
    with server.held() as allow:
        view.send("First?")
        allow(1)
        until(lambda: re.match(r"Reading [1-9]\d+ of 1,5\d\d tokens", view.texts(".reading span")[0]))
    view.shown(".answer[aria-busy=false]")
    figures = view.ask("Second?")
    assert f"{text}\n\nFirst?" in server.engine.prompt and "Yes." in server.engine.prompt
    assert re.fullmatch(r"1,5\d\d tokens cached · \d+ read in .* at [\d.]+ tokens/s · \d\d% attended", figures)


@pytest.mark.browser
@pytest.mark.parametrize(("data", "cause"), [(b"caf\xe9", "not UTF-8"), (b"%PDF-1.4", "not UTF-8"), (b" ", "empty")])
def test_a_file_that_is_not_text_is_refused(browser, server, tmp_path, data, cause):
    (view := Page(browser, server)).add_file(tmp_path / "a.txt", data)
    assert cause in view.shown("#notice").text and not view.all("#files button")


@pytest.mark.browser
def test_stop_ends_the_work_and_keeps_what_was_written(browser, server):
    server.says(prose(500))
    view, cancelled = Page(browser, server), server.ended("cancelled")
    with server.held() as allow:
        view.send("Go")
        allow(5)
        view.shown(".text p")
        view.shown("#stop").click()
        until(lambda: server.ended("cancelled") > cancelled)
    assert view.shown(".figures").text == "Stopped" and view.shown("#send") and view.texts(".text")[0]


@pytest.mark.browser
def test_a_refused_question_goes_back_to_the_box_with_its_file(browser, server, tmp_path):
    (view := Page(browser, server)).add_file(tmp_path / "long.txt", prose(5000).encode())
    view.shown("#files button")
    view.send("Well?")
    assert "4096" in view.shown("#notice").text.replace(",", "")
    assert view.shown("#files button") and view.shown("#prompt").get_attribute("value") == "Well?"
    assert not view.all("article")


@pytest.mark.browser
def test_the_page_asks_for_the_key_and_fits_a_phone(browser):
    with running(access=Access("secret")) as server:
        server.says(MARKDOWN)
        browser.set_window_size(360, 700)
        (view := Page(browser, server)).shown("#key").send_keys("wrong", Keys.ENTER)
        assert "not this server's API key" in view.shown("#notice").text
        view.shown("#key").clear()
        view.shown("#key").send_keys("secret", Keys.ENTER)
        assert "written" in view.ask(prose(200))
        wide = "return [document.body, document.querySelector('main')].some(x => x.scrollWidth > x.clientWidth)"
        assert not browser.execute_script(wide)
