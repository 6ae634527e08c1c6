"""`gateway tune` as its own process, beside a real gateway, on live traffic."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import threading

import pytest
from playwright.sync_api import expect

from gateway.policy.loader import load_policy
from tests.journeys.test_dashboard import open_page  # noqa: F401
from tests.journeys.test_present import open_dashboard, shows  # noqa: F401
from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import eventually, levers
from tests.support.process import environment_of
from tests.trials.world import World, right

# The command itself, with shorter waits.
QUICK = """
import sys
from gateway.cli import main, tune
from gateway.lab.tune import search
tune.STEP_S, search._POLICY_SPREADS_S, search._JUDGE_FAILURES = 0.1, 1.5, 2
search._FIRST_TRAINING = search._LAST_TRAINING = 200
sys.exit(main.main())
"""


class Shop(World):
    """The small model is quick, and knows where the parcels are, but not the crates."""

    def __init__(self, backend, gateway, store, cleanup):
        super().__init__(backend)
        self.gateway, self.path = gateway, gateway.settings.policy
        self.original = self.path.read_text()
        self.is_small_good, self.has_labels, self.wrong = True, True, 0
        self.preamble = ""  # with one, the small model's answers need the judge
        self._numbers, self._store, self._cleanup = itertools.count(), store, cleanup
        self._is_over = threading.Event()
        clients = [threading.Thread(target=self._keep_asking) for _ in range(5)]
        for client in clients:
            client.start()
            cleanup.callback(client.join)
        cleanup.callback(self._is_over.set)

    def send(self, thing):
        headers = {"x-gateway-label": thing} if self.has_labels else {}
        return self.gateway.chat(f"Track {thing} {next(self._numbers)}.", headers=headers)

    def _keep_asking(self):
        for thing in itertools.cycle(("parcel", "crate")):
            if self._is_over.is_set():
                return
            self.wrong += "banana" in self.send(thing).text

    def _answer(self, request):
        asked, is_small = request.json["messages"][-1]["content"], "small" in request.json["model"]
        is_right = not is_small or (self.is_small_good and "parcel" in asked)
        stream = b"".join(
            events.chat_stream(self.preamble * is_small + right(asked) if is_right else "banana")
        )
        return Reply(stream=[stream], delay=0 if is_small else 0.04)

    def tune(self, *more):
        flags = ["--judge", f"{self.backend.url}/judge", "--max-loss", "15%", "--yes", *more]
        command = [sys.executable, "-c", QUICK, "tune", "a", "--policy", self.path, *flags]
        env = os.environ | environment_of(self._store)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = self._cleanup.enter_context(subprocess.Popen(command, env=env, **pipes))
        self._cleanup.callback(process.kill)
        self._cleanup.callback((patience := threading.Timer(100, process.kill)).cancel)
        patience.start()
        return process

    def trials(self):
        return {
            trial["rule"]: trial for trial in self.gateway.get("/gateway/trials").json()["trials"]
        }

    def assert_safe(self):
        """The policy is valid, and once the gateway has it, nothing unproved is on over a tenth."""
        wanted = load_policy(self.path, self.gateway.settings).hash
        eventually(lambda: self.gateway.chat("Hello 0").headers["x-gateway-policy"] == wanted)
        assert all(t["share"] <= 0.1 or t["state"] == "passed" for t in self.trials().values())


@pytest.fixture
def shop(serve, backend, store, cleanup):
    return Shop(backend, serve("timeout: 30s"), store, cleanup)


def until(process, words):
    said = ""
    for line in process.stdout:
        said += line
        if words in line:
            return said
    raise AssertionError(said)


def ended(process, code=0):
    said = process.stdout.read()
    assert process.wait() == code, said
    return said


def test_it_keeps_what_holds_for_one_kind_and_stays_on_watch(shop, open_dashboard):  # noqa: F811
    said = ended(shop.tune())
    assert "label crate: all to small: removed: the answers got worse" in said
    assert "label parcel: all to small: faster, and no worse" in said
    assert re.search(r"^\+ *route: \{simple: small", said, re.M)
    assert shop.backend.url not in said
    assert shop.wrong == 0  # the crates' candidate never reached a user
    assert {rule: (t["state"], t["share"]) for rule, t in shop.trials().items()} == {
        "tuned-a-parcel": ("passed", 0.95)
    }
    assert sum("route" in levers(shop.send("parcel")) for _ in range(30)) > 20
    assert levers(shop.gateway.chat("Track parcel 1.", key="key-b")) == {}

    assert "goes on with" in ended(shop.tune())  # and finds nothing left
    shop.is_small_good = False
    eventually(lambda: shop.trials()["tuned-a-parcel"]["state"] == "stopped", timeout=40)
    assert not any("route" in levers(shop.send("parcel")) for _ in range(10))
    changes = shop.gateway.report()["a"]["tuning"]["changes"]
    assert {c["requests"]: c["state"] for c in changes} == {
        "label parcel": "stopped",
        "label crate": "removed",
    }
    ended(shop.tune("--undo"))
    assert shop.path.read_text() == shop.original

    ended(shop.tune())  # a new search, which the stop outlives
    assert shop.path.read_text() == shop.original
    with contextlib.suppress(pytest.skip.Exception):  # without Chromium
        page = open_dashboard(shop.gateway, "key-a", "?team=a")
        shows(page, ".tuning", "none of its trials is in force", "tuning")
        expect(page.locator(".tuning")).to_contain_text("--restart tuned-a-parcel")


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_it_goes_on_after_kill_9_and_keeps_an_operators_edit(shop, store):
    for words in ("trying it on pairs", "a tenth of users"):
        until(process := shop.tune(), words)
        assert "is running for this team already" in ended(shop.tune(), 1)
        process.kill()
        process.wait()
        shop.assert_safe()
    (draft := shop.path.with_suffix(".new")).write_text(
        shop.path.read_text().replace("timeout: 30s", "timeout: 30s # by hand")
    )
    draft.replace(shop.path)
    ended(shop.tune())
    shop.assert_safe()
    assert shop.trials()["tuned-a-parcel"]["share"] == 0.95
    assert "# by hand" in shop.path.read_text()


def test_a_judge_that_fails_and_a_signal_each_pause_it(shop):
    shop.preamble = "Well. "
    honest, shop.judge = shop.judge, lambda _: Reply({}, status=503)
    assert "The judge gives no opinion" in ended(shop.tune(), 1)
    assert shop.path.read_text() == shop.original
    shop.judge = honest
    until(process := shop.tune(), "a tenth of users")
    process.terminate()  # like Ctrl-C, which a process in the background would ignore
    assert "until the search goes on" in ended(process, 130)
    assert "total_tokens" not in shop.path.read_text()  # which every open trial has


def test_with_no_labels_it_learns_which_requests_can_go_small(shop):
    shop.has_labels = False
    said = ended(shop.tune("--small", "small"))
    assert re.search("by a learned router: faster, and no worse", said), said
    went_small = {
        thing: sum("route" in levers(shop.send(thing)) for _ in range(30))
        for thing in ("parcel", "crate")
    }
    assert (went_small["parcel"] > 15, went_small["crate"] < 15) == (True, True)
    assert len(list(shop.path.parent.glob("router-*.json"))) == 1
    ended(shop.tune("--undo"))
    assert (shop.path.read_text(), list(shop.path.parent.glob("router-*"))) == (shop.original, [])


def test_it_stays_within_its_budget(shop):
    said = ended(shop.tune("--budget", "5k"))
    assert int(re.search("used ([0-9,]+) of 5,000", said)[1].replace(",", "")) <= 5000
