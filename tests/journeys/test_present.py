"""In a real browser, the dashboard says what is true now. GATEWAY_TEST_SHOTS keeps its pictures."""

import os
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from playwright.sync_api import expect

from gateway.server import present
from tests.journeys.test_dashboard import open_page, pytestmark, sign_in  # noqa: F401
from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import eventually
from tests.support.policies import parse
from tests.support.records import record, stored
from tests.trials.world import World, banana, honest, state_is, trial_of

CHAT = "/chat/completions"


@pytest.fixture
def open_dashboard(request):
    def start(gateway, key, query=""):
        page = request.getfixturevalue("open_page")()
        page.goto(f"{gateway.url}/dashboard{query}")
        sign_in(page, key)
        return page

    return start


def shows(page, place, text, name):
    """Refresh until the text is there, and see that the page fits a phone."""

    def is_there():
        page.get_by_role("button", name="Refresh").click()
        expect(page.locator("#view")).to_have_attribute("aria-busy", "false")
        return text in " ".join(" ".join(page.locator(place).all_inner_texts()).split())

    eventually(is_there, timeout=30)
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        for theme in ("dark", "light") if (folder := os.environ.get("GATEWAY_TEST_SHOTS")) else ():
            page.evaluate(f"document.documentElement.dataset.theme = '{theme}'")
            page.screenshot(path=f"{folder}/{name}-{width}-{theme}.png")


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_a_backend_goes_from_healthy_to_hung_to_failing_to_recovered(
    serve, backend, new_backend, open_dashboard, monkeypatch, store
):
    monkeypatch.setattr(present, "HUNG_AFTER_S", 0.5)
    monkeypatch.setattr(present, "PUBLISH_INTERVAL_S", 0.1)
    urls = {"main": backend.url, "spare": new_backend().url}
    backends = ", ".join(f"{name}: {{kind: generic, url: '{url}'}}" for name, url in urls.items())
    extra = f"{{backends: {{{backends}}}, rules: [{{match: {{team: b}}, fallback: small}}]}}"
    busy, quiet = (serve(extra=extra, small="backend: spare") for _ in range(2))
    for gateway in [busy] * 30 + [quiet]:
        gateway.chat()
    page = open_dashboard(quiet, "key-admin", "?team=a")
    shows(page, ".now", "healthy Backend main since", "healthy")

    backend.routes[CHAT] = Reply(stream=[released := threading.Event(), *events.chat_stream("Hi")])
    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            pool.submit(busy.chat)
        try:
            shows(page, ".now", "3 calls have had nothing", "hung")
            expect(page.locator(".now")).to_contain_text("3 calls in flight")
            expect(page.locator("main")).not_to_contain_text("Nothing stands out")
        finally:
            released.set()

    backend.routes[CHAT] = Reply(
        {"error": {"message": "CUDA out of memory: my secret"}}, status=500
    )
    for _ in range(4):
        busy.chat()
    shows(page, ".failures", "The latest 4 calls failed", "failing")
    expect(page.locator(".failures")).to_contain_text("Backend 'main' is out of memory.")
    expect(page.locator(".now li").first).to_contain_text("failing")
    expect(page.locator("path.failed")).not_to_have_attribute("d", "")
    assert busy.chat(key="key-b").status_code == 200
    page.get_by_label("Team", exact=False).first.select_option("")
    shows(page, ".now", "b: small answers in place of big", "fallback")
    expect(page.locator("main")).not_to_contain_text("my secret")

    del backend.routes[CHAT]
    assert all(quiet.chat().status_code == 200 for _ in range(25))
    page.get_by_label("Team", exact=False).first.select_option("a")
    shows(page, ".now", "It answers again.", "recovered")
    expect(page.locator(".failures")).to_contain_text("but none of the latest 20")
    expect(page.locator(".failing")).to_have_count(0)


@pytest.mark.parametrize(
    ("status", "message", "said"),
    [
        (402, "Insufficient credits", "no credit left"),
        (400, "Your credit balance is too low", "no credit left"),
        (401, "Incorrect API key", "refuses the gateway's own key"),
    ],
)
def test_a_backends_own_trouble_is_not_blamed_on_the_client(serve, backend, status, message, said):
    backend.will_answer({"error": {"message": message, "code": "invalid_api_key"}}, status=status)
    (gateway := serve()).chat()
    meaning = gateway.report()["a"]["failures"][0]["meaning"]
    assert (meaning.startswith("Backend 'main'"), said in meaning) == (True, True)


def test_a_change_goes_through_its_states_by_the_commands_on_the_page(
    serve, backend, store, open_dashboard, tmp_path
):
    def run_as_copied(place, *more):
        text = page.locator(f"{place} .command").first.inner_text().removesuffix("Copy")
        command = [sys.executable, "-m", *shlex.split(text), "--yes", *more]
        bare = {"PYTHONPATH": str(Path.cwd()), "HOME": str(tmp_path), "GATEWAY_OFFLINE": "1"}
        done = subprocess.run(command, cwd="/", env=bare, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def hurry():
        """So that few requests are needed, and all of them are routed."""
        text = path.read_text().replace("20%", "100%").replace("10%", "50%")
        path.write_text(text.replace("simple: small", "simple: small, always: parcel"))
        eventually(lambda: "route=small" in world.ask(gateway).headers["x-gateway-levers"])

    world, gateway = World(backend), serve()
    slow = {"prefill": 100, "decode": 5000}
    stored(store, [record(slow, ago=7300, decode_tps=8, looks_simple=True) for _ in range(40)])
    path, judge = gateway.settings.policy, ("--judge", f"{backend.url}/judge")
    original, page = path.read_text(), open_dashboard(gateway, "key-a", "?since=3h&until=2h")
    shows(page, ".advice", "advised", "advised")
    advised = page.url
    run_as_copied(".advice", *judge)
    page.get_by_label("Period").select_option("1h")
    world.ask(gateway)
    state = partial(shows, page, ".advice")
    state("on trial", "on-trial")
    hurry()
    world.drive([gateway], state_is("passed"))
    state("passed", "passed")
    expect(page.locator(".now")).to_contain_text("passed")
    run_as_copied(".advice")
    state("permanent", "permanent")
    run_as_copied(".advice")
    state("removed", "removed")
    expect(page.locator(".advice")).not_to_contain_text("It measures")
    assert parse(path.read_text()).hash == parse(original).hash

    page.goto(advised)
    shows(page, ".advice", "advised", "advised")
    world.small, world.judge = banana, lambda _: Reply({}, status=500)
    run_as_copied(".advice", "--judge", f"{backend.url}/2/judge")
    hurry()
    page.get_by_label("Period").select_option("1h")
    world.drive([gateway], lambda trial: trial["blocked_by"], most=1200)
    state("blocked", "blocked")
    world.judge = honest
    world.drive([gateway], state_is("stopped"), most=3000)
    state("stopped", "stopped")
    expect(page.locator("main")).not_to_contain_text("Nothing stands out")
    assert trial_of(gateway)["share"] == 0
    run_as_copied(".advice")
    state("removed", "removed")


def test_a_request_is_found_and_the_next_team_signs_in(serve, open_dashboard):
    gateway = serve()
    gateway.chat(user="ada"), gateway.chat(messages=7), gateway.chat(key="key-b")
    page = open_dashboard(gateway, "key-a")
    page.get_by_role("link", name="Find a request").click()
    expect(page.get_by_role("link", name="req_")).to_have_count(2)
    page.get_by_label("User").fill("ada")
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="req_")).to_have_count(1)
    shows(page, "table", "200", "search")
    page.get_by_role("link", name="req_").click()
    expect(page.locator(".facts").first).to_contain_text("User (a hash)")
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, "key-b")
    expect(page.get_by_role("heading", name="b", exact=True)).to_be_visible()
    page.get_by_label("Period").select_option("custom")
    page.get_by_label("From", exact=True).fill("2020-01-01T09:00")
    page.get_by_label("To", exact=True).fill("2020-01-02T09:00")
    page.get_by_role("button", name="Show").click()
    expect(page.locator(".empty")).to_contain_text("Choose a longer period")


def test_the_chat_page_lists_the_teams_models_and_stops_an_answer(serve, backend, request):
    gateway = serve(extra="teams: {a: {keys: key-a, models: small}}")
    backend.will_stream(events.delta(content="So far"), threading.Event())
    page = request.getfixturevalue("open_page")()
    page.goto(f"{gateway.url}/chat")
    page.get_by_label("Team key").fill("key-a")
    expect(page.get_by_label("Model").locator("option")).to_have_text(["small"])
    page.get_by_label("Your question").fill("Two\nlines")
    page.keyboard.press("Enter")
    expect(page.locator(".text")).to_have_text("So far")
    page.get_by_role("button", name="Stop").click()
    assert backend.model_calls[0].hung_up.wait(5)
    assert backend.last["messages"][0]["content"] == "Two\nlines"
