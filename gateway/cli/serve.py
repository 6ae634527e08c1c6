"""The commands that run a gateway: `serve` and `demo`."""

import argparse
import asyncio
import logging
import socket
import ssl
import sys
from pathlib import Path

from gateway import native
from gateway.cli.common import CommandError
from gateway.http.network import tls_context
from gateway.http.server import listen, url_of
from gateway.http.tls import Certificate, CertificateError
from gateway.policy.live import LivePolicy
from gateway.server.app import create_app
from gateway.server.process import Server, configure_logging, serve
from gateway.server.store_move import missing_data, prepare_store
from gateway.server.supervisor import supervise
from gateway.settings import Settings
from gateway.store.choice import history_of

log = logging.getLogger(__name__)

_DEMO_WELCOME = """\
Latency Gateway demo at {url}/v1
The backend and its sample traffic are simulated. No real model is called.

Ask something, and read the timings in the headers:

  curl -i {url}/v1/chat/completions \\
    -d '{{"model": "big", "messages": [{{"role": "user", "content": "What is your name?"}}]}}'

See where each team's time goes, at {url}/dashboard or with:

  {command} report --demo

Within a minute, the trial of team simulated-faq passes and that of simulated-legal is stopped.
Team simulated-documents shows what the scheduler gains for short chats.

Chat at {url}/chat. With no key you see every team. To see what one team sees,
sign in there or on the dashboard with its key: {keys}.

Press Ctrl-C to stop."""


# gateway serve


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--policy", type=Path, metavar="FILE")
    parser.add_argument("--upstream", metavar="URL", help="its key is GATEWAY_UPSTREAM_KEY")
    parser.add_argument("--workers", type=int, metavar="N")
    parser.add_argument("--tls-cert", type=Path, metavar="FILE", help="serve HTTPS with this chain")
    parser.add_argument("--tls-key", type=Path, metavar="FILE", help="its private key")
    _add_listening_arguments(parser)


def _add_listening_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", help="default 127.0.0.1")
    parser.add_argument("--port", type=int, help="default 8000")
    parser.add_argument(
        "--allow-open", action="store_const", const=True, help="listen beyond loopback with no keys"
    )


def run_serve(arguments: argparse.Namespace, settings: Settings) -> int:
    if arguments.policy and arguments.upstream:
        raise CommandError("give --policy or --upstream, not both: a policy names its own backends")
    if settings.workers > 1 and sys.platform == "win32":
        raise CommandError("Windows takes one worker; run several gateways on one Redis instead")
    configure_logging(settings)
    policy = LivePolicy(settings)  # an invalid policy is reported here, not by a worker
    policy.log_warnings()
    try:
        if settings.ca_bundle:
            tls_context(settings)
    except ssl.SSLError:
        raise CommandError("GATEWAY_CA_BUNDLE is not a file of PEM certificates") from None
    _check_tls(settings)
    history = history_of(settings)
    prepare_store(settings, policy.current.hash)  # and so is a store that cannot be opened
    if note := missing_data(settings):
        log.warning("Note that %s", note)
    listener = _open_port(settings)
    url = url_of(listener, "https" if settings.tls_cert else "http")
    log.info("Serving policy %s at %s/v1", policy.current.hash, url)
    log.info("Records go to %s.", history)
    if not native.is_in_use():
        log.info("The request path is not compiled, and so takes more CPU. See docs/sizing.md.")
    if settings.workers > 1:
        return supervise(settings, listener)
    serve(settings, listener)
    return 0


def _check_tls(settings: Settings) -> None:
    if settings.tls_key and not settings.tls_cert:
        raise CommandError("GATEWAY_TLS_KEY needs GATEWAY_TLS_CERT, the certificate's file")
    try:
        if settings.tls_cert:
            Certificate(settings.tls_cert, settings.tls_key)
    except CertificateError as error:
        raise CommandError(str(error)) from None


def _open_port(settings: Settings) -> socket.socket:
    try:
        return listen(settings)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise CommandError(f"cannot listen on {settings.host}:{settings.port}: {cause}") from None


# gateway demo


def add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    _add_listening_arguments(parser)


def run_demo(arguments: argparse.Namespace, settings: Settings) -> None:
    configure_logging(settings)
    asyncio.run(_serve_demo(settings.for_demo()))


async def _serve_demo(settings: Settings) -> None:
    # The simulator loads aiohttp, which `gateway serve` does without.
    from gateway.lab.demo import KEYS, demo_policy, demo_simulator, send_sample_traffic

    async with demo_simulator().serving() as simulator_url:
        policy = LivePolicy(settings, demo_policy(simulator_url, settings))
        listener = _open_port(settings)
        url = url_of(listener)
        command = sys.argv[0] if sys.argv[0].endswith("gateway") else "gateway"
        print(_DEMO_WELCOME.format(url=url, command=command, keys=", ".join(KEYS)), flush=True)
        server = Server(lambda: create_app(settings, policy), settings)
        traffic = asyncio.create_task(send_sample_traffic(url))
        try:
            await server.serve(sockets=[listener])
        finally:
            traffic.cancel()
