"""A worker's open sockets: who may open one, and ending those that may not stay."""

import asyncio

from starlette.types import Scope

from gateway.core.client import Client
from gateway.errors import GatewayError, overloaded
from gateway.http.cycle import Cycle
from gateway.http.protocol import Shedding
from gateway.limits.admission import identify, team_of
from gateway.policy.compiled import Policy
from gateway.proxy.pipeline import Pipeline
from gateway.runtime.fairness import FairBuffer, current_team
from gateway.sockets.history import Histories
from gateway.sockets.session import Session
from gateway.wire.envelopes import openai_envelope
from gateway.wire.jsoncodec import encode

_CHECK_INTERVAL_S = 0.25


class Sockets:
    def __init__(self, pipeline: Pipeline, shedding: Shedding) -> None:
        self.is_draining = False
        self._pipeline = pipeline
        self._shedding = shedding
        self._histories = Histories(pipeline.settings.max_socket_history)
        self._places = FairBuffer(pipeline.settings.max_sockets)
        self._sessions: set[Session] = set()

    async def serve(self, scope: Scope, cycle: Cycle) -> None:
        """Answer a handshake, and return when the socket has ended."""
        from gateway.http.websocket import WebSocket, acceptance_of  # kept out of start-up

        client = Client(scope, cycle.receive, cycle.send)
        try:
            team = self._team_of(self._pipeline.policy.current, client.headers)
            acceptance, extensions = acceptance_of(scope["headers"])
            if not self._places.take(team, 1):
                cause = "Your team has as many sockets open as GATEWAY_MAX_SOCKETS allows."
                raise overloaded(cause)
        except GatewayError as error:
            body = encode(openai_envelope(error))
            await client.send_json(error.status, list(error.headers), body)
            return
        current_team.set(team)
        cycle.switch_protocols(acceptance)
        most = self._pipeline.settings.max_request_size
        socket = WebSocket.to_client(cycle.write_through, most, extensions)
        session = Session(socket, cycle, team, self._pipeline, self._shedding, self._histories)
        self._sessions.add(session)
        try:
            await session.run()
        finally:
            self._sessions.discard(session)
            self._places.give_back(team, 1)

    async def watch(self) -> None:
        """End the sockets whose keys a reload has revoked, and all of them at shutdown."""
        checked = self._pipeline.policy.current
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_S)
            if (policy := self._pipeline.policy.current) is not checked:
                checked = policy
                for session in self._sessions:
                    self._check_key(policy, session)
            if self.is_draining:
                for session in self._sessions:
                    session.retire()

    def _check_key(self, policy: Policy, session: Session) -> None:
        try:
            if self._team_of(policy, session.headers) != session.team:
                raise GatewayError(401, "invalid_api_key", "The key is now another team's.")
        except GatewayError as error:
            session.end(error)

    def _team_of(self, policy: Policy, headers: dict[bytes, bytes]) -> str:
        # CORS does not cover sockets, so any web page could otherwise use a gateway without keys.
        if policy.is_open and (origin := headers.get(b"origin", b"").decode("latin-1")):
            allowed = self._pipeline.settings.cors_origins
            is_own = origin.partition("://")[2] == headers.get(b"host", b"").decode("latin-1")
            if not (is_own or origin in allowed or "*" in allowed):
                message = "A web page of this origin may not open a socket."
                raise GatewayError(403, "origin_refused", f"{message} See GATEWAY_CORS_ORIGINS.")
        return team_of(identify(policy, headers))
