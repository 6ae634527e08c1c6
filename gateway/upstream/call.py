"""One HTTP call to one replica. It holds a slot, and reports its outcome to the breaker."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Final

from gateway.errors import GatewayError
from gateway.http.connection import NetworkError, Response
from gateway.http.pool import CONNECT_TIMEOUT_S, Upload
from gateway.records.headers import Headers
from gateway.records.timeline import Moments, now
from gateway.upstream.candidate import Candidate
from gateway.upstream.fleet import Fleet
from gateway.upstream.headers import headers_for
from gateway.upstream.health import OutlierState
from gateway.upstream.queue import Ticket
from gateway.upstream.retries import is_policy_timeout, is_transient, retry_after_s
from gateway.upstream.socket import BackendSocket
from gateway.upstream.status import ReplicaStatus, fault_of
from gateway.wire.envelopes import backend_error
from gateway.wire.jsoncodec import Json, decode

log = logging.getLogger(__name__)

_MAX_ERROR_SIZE: Final = 256 * 1024
_ERROR_BODY_WAIT_S: Final = 2.0  # the status alone is enough to fail over on
_SHORTEST_SECRET: Final = 8  # a shorter key would be found in ordinary words
_MODEL_NOT_SERVED: Final = (401, 402, 403, 404)


class Call:
    """It counts as in flight from when it is made until `finish`."""

    def __init__(
        self,
        fleet: Fleet,
        candidate: Candidate,
        forwarded: Mapping[str, str],
        connect_timeout_s: float = CONNECT_TIMEOUT_S,
        ticket: Ticket | None = None,
    ) -> None:
        self.model = candidate.model
        self.replica = candidate.replica
        self.moments = Moments()
        self.status = 0
        self.headers: Headers = []  # those of the backend's that the client should see
        self.is_stream = False
        self.is_finished = False
        self.health = health = fleet.replicas.health(candidate.model, candidate.replica)
        self.is_probe = health.is_broken(candidate.team_timeout)
        self._fleet = fleet
        self._team_timeout = candidate.team_timeout
        self._is_substitute = candidate.is_substitute
        self._connect_timeout_s = connect_timeout_s
        self._forwarded = forwarded
        self.ticket = ticket  # for its slot, where the backend has a queue
        self._response: Response | None = None
        self._is_upload = False
        self.fault: str | None = None  # what the backend's failure was about
        place = (candidate.model.backend.name, candidate.replica)
        self._status = fleet.statuses.get_shared(place, ReplicaStatus)
        self._status.calls.add(self)
        self._outlier_state = health.outlier_state
        health.started(at := fleet.clock(), candidate.team_timeout)
        if self._outlier_state:
            self._outlier_state.started(self, at)

    async def open(
        self,
        method: str,
        path: str,
        body: bytes | Upload | None = None,
        query: str = "",
        *,
        only_once: bool = False,
    ) -> None:
        """Send the request and wait for the reply's headers. A status that is not 2xx raises."""
        headers = headers_for(self.model, self.replica, path, self._forwarded)
        url, pool = self.model.url(self.replica, path, query), self._fleet.pool
        self.status = 0
        try:
            if isinstance(body, Upload):
                self._is_upload = True
                response = await pool.upload(method, url, headers, body, self.moments)
            else:
                timeout_s = self._connect_timeout_s
                response = await pool.send(
                    method, url, headers, body, self.moments, timeout_s, only_once=only_once
                )
        except NetworkError as error:
            raise self._network_error(error) from None
        await self._take(response, path)

    async def open_on(self, socket: BackendSocket, path: str, body: Json, only_once: bool) -> bool:
        """As `open`. Returns False if the request is to be sent over HTTP instead."""
        headers = headers_for(self.model, self.replica, path, self._forwarded)
        url, self.status = self.model.url(self.replica, path, ""), 0
        try:
            timeout_s = self._connect_timeout_s
            response = await socket.send(url, headers, body, self.moments, timeout_s, only_once)
        except NetworkError as error:
            raise self._network_error(error) from None
        if response:
            await self._take(response, path)
        return response is not None

    async def _take(self, response: Response, path: str) -> None:
        self._response, self.status, self.moments.answered = response, response.status, now()
        self.is_stream = b"event-stream" in response.headers.get(b"content-type", b"").lower()
        self.headers = self.model.returned_headers.pick(response.headers)
        if response.status >= 300:
            raise self.without_secrets(await self._read_error(path))

    async def read(self) -> bytes:
        """Whatever has arrived, or nothing at the end."""
        assert self._response
        try:
            return await self._response.read()
        except NetworkError as error:
            raise self._network_error(error) from None

    async def read_whole(self, max_size: int) -> bytes:
        assert self._response
        try:
            return await self._response.read_whole(max_size)
        except NetworkError as error:
            raise self._network_error(error) from None

    def close(self) -> None:
        """Hang up, if the reply is still coming."""
        if self._response is not None:
            self._response.close()

    def finish(self, error: GatewayError | None = None, *, has_answered: bool = False) -> None:
        """Give back the slot, and tell the breaker. Only a good answer keeps its connection."""
        if self.is_finished:
            return
        self.is_finished = True
        health, timeout = self.health, self._team_timeout
        was_broken = health.is_broken(timeout)
        if self._outlier_state:
            self._report_to_outlier_detection(self._outlier_state, error, has_answered)
        if error or not has_answered:
            self.close()
        self._status.calls.discard(self)
        if error:
            if fault := fault_of(error):
                self.fault = fault
                self._status.failed(fault)
            self._report_to_breaker(error)
            if health.is_broken(timeout) and not was_broken:
                log.warning("%s keeps failing for %s: %s.", self.replica, self._name, error.code)
        elif has_answered:
            self._status.answered()
            health.succeeded(timeout)
            if was_broken:
                log.info("%s is serving %s again.", self.replica, self._name)
        health.in_flight -= 1
        if self.ticket:
            self.ticket.release()

    @property
    def is_open(self) -> bool:
        """Whether the body is still coming. Once it has come, the connection is in the pool."""
        return self._response is not None and self._response.connection is not None

    @property
    def may_have_worked(self) -> bool:
        """False if nothing was sent, or if the backend turned the request away with a 4xx.

        An upload that has begun always counts, since it cannot be sent again.
        """
        was_turned_away = 400 <= self.status < 500 and self.status != 408
        return self.moments.sent is not None and (self._is_upload or not was_turned_away)

    @property
    def reply_headers(self) -> Mapping[bytes, bytes]:
        return self._response.headers if self._response else {}

    @property
    def forbids_storing(self) -> bool:
        return b"no-store" in self.reply_headers.get(b"cache-control", b"").lower()

    def silent_s(self) -> float:
        """How long the replica has kept this call waiting. A slow client does not count."""
        if self._response is None:
            return 0.0 if self._is_upload else self._age_s()
        connection = self._response.connection
        if connection is None or connection.is_paused:
            return 0.0
        return now() - self._last_progress(connection.active_at)

    def without_secrets(self, error: GatewayError) -> GatewayError:
        """Some backends quote the key that they refuse."""
        for value in (*self.model.headers.values(), *self.replica.secrets()):
            secret = value.removeprefix("Bearer ")
            if len(secret) >= _SHORTEST_SECRET:
                error.message = error.message.replace(secret, "[redacted]")
                error.original = {k: v for k, v in error.original.items() if secret not in str(v)}
        return error

    @property
    def _name(self) -> str:
        return f"'{self.model.name or self.model.backend.name}'"

    def _age_s(self) -> float:
        return now() - self.moments.started if self.moments.started else 0.0

    def _last_progress(self, last_bytes_at: float) -> float:
        return last_bytes_at

    def _is_complete(self) -> bool:
        """Whether a call that has answered got to the end of its answer."""
        return True

    def _report_to_outlier_detection(
        self, state: OutlierState, error: GatewayError | None, has_answered: bool
    ) -> None:
        at, moments = self._fleet.clock(), self.moments
        if error:
            is_ours = is_policy_timeout(error) or (error.code == "overloaded" and not moments.sent)
            if is_transient(error) and error.status != 429 and not is_ours:
                state.failed(self, at)
            else:
                state.ended(self, at)
        elif has_answered and self._is_complete():
            state.succeeded(self, at, (moments.first_token or now()) - moments.started)
        else:
            state.ended(self, at, self.silent_s())

    def _report_to_breaker(self, error: GatewayError) -> None:
        if error.code == "overloaded" and self.moments.sent is None:
            return  # the gateway had no file for a connection
        at = self._fleet.clock()
        if self._team_timeout and is_policy_timeout(error):
            self.health.timed_out(at, self._team_timeout)
        # If the gateway chose the model, its absence is not the client's mistake.
        elif is_transient(error) or (self._is_substitute and error.status in _MODEL_NOT_SERVED):
            self.health.failed(at, retry_after_s(error))

    async def _read_error(self, path: str) -> GatewayError:
        said = f"Backend '{self.model.backend.name}' answered {self.status} for {path}"
        if self.status < 400:
            return GatewayError(502, "backend_redirect", f"{said}; correct its URL in the policy.")
        body = b""
        try:
            async with asyncio.timeout(_ERROR_BODY_WAIT_S):
                body = await self.read_whole(_MAX_ERROR_SIZE)
            error = backend_error(decode(body), self.status)
        except TimeoutError:
            self.close()
            error = GatewayError(self.status, "backend_error", f"{said}, and then stalled.")
        except (GatewayError, ValueError):
            text = " ".join(body.decode(errors="replace").split())[:500]
            error = GatewayError(self.status, "backend_error", f"{said}: {text or 'no message'}")
        error.headers, error.is_backends_status = self.headers, True
        return error

    def _network_error(self, error: NetworkError) -> GatewayError:
        return error.about(f"Backend '{self.model.backend.name}'")
