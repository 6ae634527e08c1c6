"""The dashboard in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import eventually
from tests.support.records import record, stored
from tests.trials.world import World, state_is

CHROMIUM = shutil.which("chromium")
ODD_NAME = "<img src=x onerror=alert(1)>"

pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH"),
    pytest.mark.xdist_group("browser"),
]
expect.set_options(timeout=20_000)


@pytest.fixture
def open_page(cleanup):
    # Opened late and not kept: while Playwright runs, this thread can start no event loop.
    def start():
        playwright = cleanup.enter_context(sync_playwright())
        return cleanup.enter_context(
            playwright.chromium.launch(executable_path=CHROMIUM)
        ).new_page()

    return start


def sign_in(page, key):
    expect(page.get_by_label("Team or admin key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def test_an_admin_goes_from_all_teams_to_one_request_by_keyboard(open_page, serve, store):
    slow = {"rerank": 900, "prefill": 100, "decode": 100}
    records = [record(slow, ago=n * 20, model=ODD_NAME, policy=f"p{n // 30}") for n in range(60)]
    stored(store, [*records, record(team="b")])
    gateway = serve("retrieval: {source: search, rerank: {backend: main}}")
    page, asked, faults = open_page(), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", faults.append)
    page.goto(f"{gateway.url}/dashboard")
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("does not know this API key")
    sign_in(page, "key-admin")
    expect(page.locator(".glance")).to_have_count(2)
    rerank, prefill = (
        page.locator(f".part.{n}").first.bounding_box() for n in ("rerank", "prefill")
    )
    assert rerank["width"] / prefill["width"] == pytest.approx(9, rel=0.05)

    page.get_by_role("link", name="Drop the rerank").press("Enter")
    expect(page.locator(".diff")).to_contain_text("rerank: false")
    expect(page.locator(".mark").first).to_have_text("policy p0")
    expect(page.get_by_role("cell", name=ODD_NAME).first).to_be_visible()
    page.get_by_label("Period").select_option("24h")
    page.reload()
    expect(page.get_by_label("Team", exact=False).first).to_have_value("a")
    assert page.url.endswith("?team=a&since=24h")

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("link", name="req_").first.press("Enter")
    expect(page.locator(".waterfall .name")).to_have_text(list(slow))
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("main img").count() == 0
    page.go_back()
    expect(page.locator(".chart")).to_have_count(3)

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_role("button", name="Dark theme").click()
    expect(page.locator("body")).not_to_have_css("background-color", light)
    assert all(url.startswith(gateway.url) and "key-admin" not in url for url in asked)
    assert faults == []


def test_a_team_sees_only_itself_and_is_helped_when_there_is_nothing(open_page, serve, store):
    stored(store, [theirs := record(team="b")])
    gateway, page = serve(), open_page()
    page.goto(f"{gateway.url}/dashboard")
    sign_in(page, "key-a")
    expect(page.locator(".empty")).to_contain_text(f'base_url="{gateway.url}/v1"')
    expect(page.locator("#team option")).to_have_text(["a"])
    for query, refusal in (("team=b", "Only an admin key"), (f"request={theirs.id}", "no request")):
        page.goto(f"{gateway.url}/dashboard?{query}")
        expect(page.get_by_role("alert")).to_contain_text(refusal)
    page.get_by_role("button", name="Sign out").click()
    page.reload()
    expect(page.get_by_label("Team or admin key")).to_be_visible()


def is_within_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    hidden = (
        "[...document.querySelectorAll('.scroll, html')].filter(e => e.scrollWidth > e.clientWidth)"
    )
    return (
        page.evaluate(f"{hidden}.length") == 0
        and page.locator(".top").bounding_box()["height"] < 110
    )


def test_what_is_wrong_comes_first(open_page, serve, store):
    failed = [record(team="z", outcome="error", status=503, error="overloaded") for _ in range(25)]
    slow = [record({"prefill": 2000, "decode": 100}, team="b", input_tokens=4) for _ in range(20)]
    stored(store, [*failed, *slow, *(record(team=team) for team in "aaaz" for _ in range(5))])
    gateway, page = serve(), open_page()
    gateway.settings.policy.write_text(gateway.settings.policy.read_text() + "rules: []\n")
    eventually(lambda: gateway.get("/readyz").json()["policy_error"])
    page.goto(f"{gateway.url}/dashboard")
    sign_in(page, "key-admin")
    expect(page.locator(".trouble")).to_contain_text("duplicate key: 'rules'")
    expect(page.locator(".glance h2")).to_have_text(["z", "b", "a"])
    failing, waiting, fine = page.locator(".glance").all()
    expect(failing).to_contain_text("83% of calls failed")
    expect(waiting).to_contain_text("Prefill takes 2.0")
    expect(page.get_by_text("Nothing stands out")).to_have_count(1)
    long, short = (team.locator(".part.prefill").first.bounding_box() for team in (waiting, fine))
    assert long["width"] / short["width"] == pytest.approx(20, rel=0.05)
    assert is_within_phone(page)
    failing.get_by_role("link", name="req_").first.click()
    expect(page.locator("main")).to_contain_text("error 503 overloaded")
    page.goto(f"{gateway.url}/dashboard?team=aa")
    expect(page.locator(".empty")).to_contain_text("There is no team 'aa'. Did you mean 'a'?")


def test_a_team_lead_follows_a_colleagues_link_and_downloads_last_week(open_page, serve, store):
    stored(store, [record(ago=ago) for ago in (60, 7 * 86400)])
    gateway, page = serve(), open_page()
    page.goto(f"{gateway.url}/dashboard?team=b")
    sign_in(page, "key-a")
    page.get_by_role("link", name="Show your own team").click()
    expect(page.locator("article h2")).to_have_text("a")
    assert is_within_phone(page)
    page.goto(f"{gateway.url}/dashboard")
    expect(page).to_have_url(f"{gateway.url}/dashboard?team=a")
    page.get_by_label("Period").select_option(label="Last week")
    with page.expect_download() as download:
        page.get_by_label("Download").select_option("csv")
    assert download.value.suggested_filename.startswith("latency-a-")
    assert download.value.path().read_text().splitlines()[1].startswith("a,,,1,0,")


def test_a_stopped_trial_shows_its_interval_and_lost_pairs(open_page, serve, backend):
    world = World(backend)
    gateway, world.small = serve(f"{world.rule()}, capture: true"), lambda _: ODD_NAME
    world.drive([gateway], state_is("stopped"))
    page = open_page()
    page.goto(f"{gateway.url}/dashboard")
    sign_in(page, "key-a")
    page.get_by_role("link", name="Trial of route").last.click()
    expect(page.locator(".lost li").first).to_contain_text(ODD_NAME)
    expect(page.locator(".lost li").first).to_contain_text("is at the depot")
    expect(page.locator(".badge.stopped, path.band, .arms")).to_have_count(3)
    assert is_within_phone(page)


def test_the_chat_page_says_how_an_answer_ended_and_loses_no_question(open_page, serve, backend):
    gateway, page = serve(), open_page()
    page.goto(f"{gateway.url}/chat")
    page.get_by_label("Team key").fill("key-a")

    def ask(question, *stream):
        backend.routes["/chat/completions"] = Reply(stream=list(stream))
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        page.get_by_label("Your question").fill(question)
        page.keyboard.press("Enter")
        return expect(page.locator(".answer").last)

    ask("One", *events.ending("content_filter")).to_contain_text("content filter")
    ask("Two", events.delta(refusal="No."), *events.ending("stop")).to_contain_text("refused: No.")
    ask("Three", events.delta(content="Line\n" * 60), *events.ending("length")).to_contain_text(
        "cut off"
    )
    ask("Four", events.delta(content="Here"), 30).to_contain_text("Here")
    expect(page.get_by_text("Here")).to_be_in_viewport()
    assert [m["role"] for m in backend.last["messages"]] == ["user", "assistant", "user"]
    gateway.stop()
    page.get_by_label("Your question").fill("")
    ask("Five").to_contain_text("The gateway cannot be reached.")
    expect(page.get_by_label("Your question")).to_have_value("Five")
