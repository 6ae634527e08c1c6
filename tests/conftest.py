import contextlib
import gc
import itertools
import os

import pytest
from hypothesis import settings as hypothesis_settings

from gateway.settings import Settings
from tests.support.backend import Backend
from tests.support.gateway import Gateway
from tests.support.policies import policy_text
from tests.support.redis import start_redis

pytest_plugins = ["tests.support.engine"]

# The clients need an environment of their own: see scripts/test-clients. Real models, a browser
# and live traffic take every core, which upsets tests of timing. So those run only when they are
# named, as CI does.
collect_ignore = ["clients", "journeys", "real_servers"]

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

for name in list(os.environ):
    is_setting = name.startswith("GATEWAY_") and not name.startswith(
        ("GATEWAY_TEST_", "GATEWAY_NATIVE")
    )
    if is_setting or name.lower().endswith("_proxy"):
        del os.environ[name]
os.environ["GATEWAY_OFFLINE"] = "1"


def pytest_collection():
    gc.disable()  # importing the SDKs makes millions of objects, and no garbage


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk them, and stall the gateway under test
    gc.enable()


def pytest_runtest_logfinish():
    """What earlier tests leave behind would grow to a stall of half a second in a later one."""
    gc.collect()
    gc.freeze()


def pytest_generate_tests(metafunc):
    if "store" in metafunc.fixturenames and metafunc.definition.get_closest_marker("both_stores"):
        metafunc.parametrize("store", ["sqlite", "redis"], indirect=True)


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    server = start_redis(tmp_path_factory.mktemp("redis"))
    yield server
    server.stop()


@pytest.fixture
def store(request, tmp_path):
    """The settings that name an empty store."""
    settings = {"data_dir": tmp_path / "data"}
    if getattr(request, "param", os.environ.get("GATEWAY_TEST_STORE")) == "redis":
        url = request.getfixturevalue("redis_server").url
        settings |= {"redis_url": url, "redis_prefix": os.urandom(6).hex()}
    # Three test processes on two cores can keep Redis waiting.
    return settings | {"redis_timeout": "5s"}


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def new_backend(cleanup):
    def start(**options):
        backend = Backend(**options)
        cleanup.callback(backend.stop)
        return backend

    return start


@pytest.fixture
def backend(new_backend):
    return new_backend()


@pytest.fixture
def serve(store, cleanup, tmp_path, backend):
    """Start a gateway in front of `backend`, with these levers on for team `a`."""
    numbers = itertools.count()

    def start(levers="", *, text=None, url=None, settings=None, observers=(), **options):
        path = tmp_path / f"policy-{next(numbers)}.yaml"
        path.write_text(text or policy_text(url or backend.url, levers, **options))
        defaults = {"policy": path, "port": 0, "grace_period": "200ms", **store}
        gateway = Gateway(Settings(**defaults | (settings or {})), observers)
        cleanup.callback(gateway.stop)
        return gateway

    return start
