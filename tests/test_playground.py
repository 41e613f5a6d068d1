"""The playground in headless Chromium, against a real gateway."""

import base64
import json
import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness import PATIENCE_S
from tests.keyed_gateway import OPEN_KEY, PRIVATE_KEY, TOO_LONG_FOR_D1, keyed_gateway
from tests.pictures import clip, picture
from tests.tools import tool

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'
AWKWARD = "it's ''' \"\"\" $HOME `id` $(id) !! \\ \\n %s \t é 🙂 \u202e \x7f\nJSON\n\\"


@pytest.fixture(scope="module")
def started():
    with keyed_gateway() as started:
        yield started


@pytest.fixture
def gateway(started):
    return started[0]


@pytest.fixture
def host(started):
    return started[1]


@pytest.fixture(scope="module")
def tab():
    program = tool("chromium", "chromium-browser")
    expect.set_options(timeout=1000 * PATIENCE_S / 4)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET).new_page()


@pytest.fixture
def blank(tab):
    """Every test also shows that the page threw nothing, kept to its policy and called no other origin."""
    faults, urls = [], []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: "Content Security Policy" in message.text and faults.append(message.text),
        "request": lambda request: urls.append(request.url),
    }
    tab.set_viewport_size({"width": 1280, "height": 800})
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    own = (tab.url, "data:")
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults and urls and not [url for url in urls if not url.startswith(own)]


@pytest.fixture
def page(blank, gateway):
    blank.goto(gateway.url)
    enter_key(blank, OPEN_KEY)
    expect(blank.locator("#model")).to_have_value("d1")
    return blank


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def ask(page, model=None):
    """The body that was sent, and the response's."""
    if model:
        page.select_option("#model", model)
    with page.expect_response("**/v1/systemone") as exchange:
        page.keyboard.press("Control+Enter")
    expect(page.locator("#verdict")).not_to_have_text("Asking…")
    return exchange.value.request.post_data, exchange.value.json()


def bars(parent):
    """Each row's label, its figure, and how much of its track is filled."""
    return parent.locator(".answer li").evaluate_all(
        """rows => rows.map(({children: [label, value, track]}) =>
            [label.textContent, value.textContent, track.firstChild.offsetWidth / track.offsetWidth])"""
    )


def copied(page):
    page.get_by_role("button", name="Copy").click()
    expect(page.locator("#copied")).to_have_text("Copied")
    page.fill("#state", "")
    page.keyboard.press("Control+V")
    return page.input_value("#state")


def test_a_gateway_without_keys_answers_at_once(blank, d1):
    headers = blank.goto(d1.url).headers
    assert headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    expect(blank.locator("#model")).to_have_value("lfm2-d1")
    expect(blank.get_by_label("API key")).to_be_hidden()
    _, reply = ask(blank)
    refund, team, mood = reply["answers"].values()
    shares = [refund["noul"], 1 - refund["noul"], *team["probabilities"].values(), *mood["probabilities"].values()]
    labels, figures, widths = zip(*bars(blank), strict=True)
    assert labels[:5] == ("yes", "no", "billing", "shipping", "technical")
    assert list(figures) == [f"{share:.1%}" for share in shares] and widths == pytest.approx(shares, abs=0.01)
    total, computed = reply["usage"]["prompt_tokens"], reply["usage"]["computed_tokens"]
    expect(blank.locator("article footer")).to_contain_text(f"saved {total - computed:,} of {total:,} tokens")
    assert "Authorization" not in blank.inner_text("#code")
    ask(blank)
    expect(blank.locator("article footer")).to_contain_text("A stored answer")


def test_a_key_opens_only_its_own_models_and_is_not_stored(blank, gateway):
    blank.goto(gateway.url)
    expect(blank.locator("#notice")).to_contain_text("needs an API key")
    expect(blank.get_by_label("API key")).to_be_focused()
    for key, words in (MARKUP, "not valid"), ("clé", "ASCII"):
        enter_key(blank, key)
        expect(blank.locator("#notice")).to_contain_text(words)
    enter_key(blank, PRIVATE_KEY)
    expect(blank.locator("#model option")).to_have_text(["fallback (route)"])
    expect(blank.locator("#pools h3")).to_have_text(["d1"])
    assert ask(blank)[1]["model"] == "d1"
    assert blank.evaluate("[localStorage.length, sessionStorage.length, document.cookie]") == [0, 0, ""]
    assert PRIVATE_KEY not in blank.content() + blank.url


def test_markup_is_shown_as_text(page):
    page.fill("#state", MARKUP)
    for field in ".id", "[data-type=choice] .key", "[data-type=score] .text":
        page.locator(field).first.fill(MARKUP)
    page.set_input_files("#files", {"name": MARKUP.replace("/", ""), "mimeType": "", "buffer": picture()})
    assert json.loads(ask(page)[0])["state"] == MARKUP
    expect(page.locator(".answer h4").first).to_have_text(MARKUP)
    assert {MARKUP, f"0 · {MARKUP}"} <= {label for label, _, _ in bars(page)}
    assert json.dumps(MARKUP) in page.inner_text("#code")
    assert page.locator("main img, main b").count() == 0 and page.title() == "decisiond playground"


def test_key_order_and_big_integers_arrive_unchanged(page, host):
    state, keys = '{"2": 123456789012345678901234567890, "1": []}', ["10", "2", "__proto__"]
    page.get_by_label("JSON", exact=True).check()
    page.fill("#state", state)
    for index, key in enumerate(keys):
        page.locator(".id").nth(index).fill(key)
        page.locator("[data-type=choice] .key").nth(index).fill(key)
    _, reply = ask(page, "hosted")
    seen = host.seen[-1].body
    assert json.dumps(seen["state"]) == state
    assert list(seen["questions"]) == list(seen["questions"]["2"]["criteria"]) == keys
    expect(page.locator(".answer h4")).to_have_text(keys)
    shown = [(label, figure) for label, figure, _ in bars(page)[2:5]]
    assert shown == [(key, f"{share:.1%}") for key, share in reply["answers"]["2"]["probabilities"].items()]


def test_a_mistake_is_named(page):
    page.fill("#state", TOO_LONG_FOR_D1)
    _, refusal = ask(page)
    expect(page.locator("article .problem")).to_contain_text(refusal["detail"][0]["msg"])
    for make_mistake, words in [
        (lambda: page.locator("[data-type=choice] .key").last.fill("billing"), 'option "billing" twice'),
        (lambda: page.get_by_label("JSON", exact=True).check(), "The state is not JSON"),
        (lambda: page.locator(".id").first.fill("team"), 'Two questions have the id "team"'),
    ]:
        make_mistake()
        page.click("#ask")
        expect(page.locator("#draft-problem")).to_contain_text(words)
        expect(page.locator("#copy")).to_be_disabled()


def test_two_models_stand_side_by_side_and_each_says_why(page):
    page.select_option("#rival", "canary")
    ask(page, "escalating")
    expect(page.locator("#verdict")).to_have_text(re.compile(r"They agree on \d of 3"))
    left, right = page.locator("article").all()
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    expect(left).to_contain_text("Answered by hosted, because d1 was unsure.")
    expect(right).to_contain_text("Route canary sent this state to its canary.")
    page.select_option("#rival", "d1")
    page.fill("#state", TOO_LONG_FOR_D1)
    ask(page, "fallback")
    expect(left).to_contain_text("Route fallback fell back: d1 could not take this request.")
    # A provider reports no computed tokens, which is no saving.
    expect(left.locator("footer")).to_have_text(re.compile(r"^100 input tokens · USD"))
    expect(right.locator(".problem")).to_be_visible()


def test_files_are_dropped_picked_and_removed(page, host):
    dropped = page.evaluate_handle(
        """bytes => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "dropped.png", {type: "image/png"}));
            return transfer;
        }""",
        list(picture(1)),
    )
    page.dispatch_event("#state", "drop", {"dataTransfer": dropped})
    picked = [("unwanted.png", "image/png", picture(2)), ("clip.wav", "audio/wav", clip(0.1)), ("none.png", "", b"")]
    page.set_input_files("#files", [{"name": name, "mimeType": kind, "buffer": data} for name, kind, data in picked])
    expect(page.locator("#draft-problem")).to_have_text("none.png was not added: it is empty")
    page.get_by_label("Remove unwanted.png").click()
    expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 192)
    ask(page, "hosted")
    seen = host.seen[-1].body
    assert [base64.b64decode(url.partition(",")[2]) for url in seen["images"]] == [picture(1)]
    assert [base64.b64decode(item["data"]) for item in seen["media"]] == [clip(0.1)]


@pytest.mark.parametrize(("language", "runner"), [("curl", "sh"), ("Python", sys.executable)])
def test_the_copied_program_sends_the_same_request(page, host, language, runner):
    if language == "curl":
        # As on plain http. The other language goes through the real one.
        assert page.evaluate("delete Navigator.prototype.clipboard, navigator.clipboard") is None
    page.fill("#state", AWKWARD)
    # Larger than one argument of a command may be.
    page.set_input_files("#files", {"name": "a.wav", "mimeType": "audio/wav", "buffer": clip(3.2)})
    page.get_by_label("Skip stored answers").check()
    _, reply = ask(page, "hosted")
    calls = len(host.seen)
    page.get_by_label(language, exact=True).check()
    program = copied(page)
    assert OPEN_KEY not in program and not set(program) & set("\t\x7f\u202e")
    environment = os.environ | {"DECISIOND_API_KEY": OPEN_KEY, "no_proxy": "*"}
    assert json.loads(subprocess.check_output([runner], input=program.encode(), env=environment)) == reply
    from_page, from_program = (seen.body for seen in host.seen[calls - 1 :])
    assert from_program == from_page and from_program["state"] == AWKWARD


def test_the_keyboard_is_enough(page):
    keyboard = page.keyboard

    def tab_to(selector):
        for _ in range(80):
            keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab never reaches {selector}")

    for _ in range(3):
        tab_to(".question > .remove")
        keyboard.press("Enter")
    keyboard.press("Enter")
    keyboard.type("Hot?")
    for key in "Shift+Tab", "Shift+Tab", "End":
        keyboard.press(key)
    for level in "no", "yes":
        tab_to(".text")
        keyboard.type(level)
    tab_to("#ask")
    sent = json.loads(ask(page)[0])
    assert sent["questions"] == {"q1": {"type": "score", "instructions": "Hot?", "criteria": ["no", "yes"]}}


def test_pools_follow_the_gateway(page, gateway):
    row = page.locator("#pools li").filter(has=page.get_by_role("heading", name="spare"))
    expect(row.locator(".state")).to_have_text("unloaded")
    assert gateway.ask("x", {"q": {"type": "noul"}}, model="spare").status == 200
    expect(row).to_have_text(re.compile(r"ready.*cpu.*Prefix hits\d+% of 1"))


def test_it_fits_a_phone_in_light_and_dark(page):
    page.set_viewport_size({"width": 320, "height": 640})
    page.locator("[data-type=choice] .key").first.fill("long" * 30)
    page.select_option("#rival", "hosted")
    ask(page)
    expect(page.locator("article h3").first).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    for scheme in "dark", "light":
        page.emulate_media(color_scheme=scheme)
        colours = page.evaluate("['color', 'backgroundColor'].map(name => getComputedStyle(document.body)[name])")
        text, background = (sum(map(int, re.findall(r"\d+", colour))) for colour in colours)
        assert (text > background) == (scheme == "dark")
