"""One client's socket: its lanes, the requests that wait in them, and how it ends."""

import asyncio
import contextlib
from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Final

from gateway.errors import GatewayError, overloaded
from gateway.http.backlog import WaitingRequest
from gateway.http.cycle import Cycle
from gateway.http.protocol import Shedding
from gateway.limits.bodies import Reservation
from gateway.proxy.pipeline import Pipeline
from gateway.records.headers import Headers
from gateway.records.timeline import now
from gateway.runtime.offload import Offload
from gateway.sockets import events
from gateway.sockets.history import Histories, History
from gateway.sockets.turn import Turn
from gateway.upstream.socket import BackendSocket
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.responses.request import ResponsesRequest

if TYPE_CHECKING:
    from gateway.http.websocket import WebSocket

MOST_LANES: Final = 32
MOST_WAITING: Final = 64
PING_INTERVAL_S = 25.0  # load balancers drop a connection that is silent for a minute
LONGEST_IDLE_S = 3600.0

_PATH: Final = "/v1/responses"
_CLOSING_WAIT_S: Final = 1.0
_READ_AT_ONCE: Final = 16 * 1024  # compressed, this can stand for a thousand times as much
_GOING_AWAY, _POLICY_VIOLATION, _TRY_AGAIN_LATER = 1001, 1008, 1013  # as in RFC 6455's registry
# These describe the handshake, or ask for a reply that a socket cannot give.
_NOT_OF_A_REQUEST: Final = (b"content-", b"sec-websocket-", b"prefer", b"x-gateway-progress")


class _Lane:
    """The requests with one `stream_id`, which are answered in order."""

    def __init__(self, stream_id: str | None, backend: BackendSocket) -> None:
        self.stream_id = stream_id
        self.backend = backend
        self.waiting: deque[tuple[events.Create, int]] = deque()  # each with its size
        self.task: asyncio.Task[None] | None = None
        self.turn: Turn | None = None
        self.latest_id = ""  # only this response of the lane can be continued


class Session:
    def __init__(
        self,
        socket: "WebSocket",
        cycle: Cycle,
        team: str,
        pipeline: Pipeline,
        shedding: Shedding,
        histories: Histories,
    ) -> None:
        self.team = team
        given: Headers = cycle.scope["headers"]
        self._header_lines = [line for line in given if not line[0].startswith(_NOT_OF_A_REQUEST)]
        self.headers = dict(self._header_lines)
        self._socket = socket
        self._cycle = cycle
        self._pipeline = pipeline
        self._shedding = shedding
        self._histories = histories
        self._lanes: dict[str | None, _Lane] = {}  # the least recently used first
        self._room = Reservation(pipeline.bodies, team, None, is_counted=False)
        self._waiting = self._waiting_size = 0
        self._unread = b""
        self._used_at = now()
        self._is_retiring = False
        self._deadline: asyncio.Timeout | None = None

    async def run(self) -> None:
        try:
            await self._read_messages()
        except GatewayError as error:
            self.end(error)
        except asyncio.CancelledError:  # the grace period is over, which each request is to say
            for task in self._tasks():
                task.cancel()
            await asyncio.gather(*self._tasks(), return_exceptions=True)
            self._close(_GOING_AWAY, "The gateway is shutting down.")
        finally:
            self._abandon()
            await asyncio.gather(*self._tasks(), return_exceptions=True)
            for lane in list(self._lanes.values()):
                self._drop(lane)
            self._room.release()
            await self._hang_up()

    def end(self, error: GatewayError) -> None:
        """Say why, and abandon what is being answered."""
        self._send(events.error_event(error), None)
        self._close(_TRY_AGAIN_LATER if error.status >= 500 else _POLICY_VIOLATION, error.code)

    def retire(self) -> None:
        """End once the requests that have been sent are answered."""
        self._is_retiring = True
        if not (self._tasks() or self._socket.unfinished_size):
            self._close(_GOING_AWAY, "The gateway is shutting down.")

    def _close(self, code: int, reason: str) -> None:
        self._socket.close(code, reason)
        self._abandon()
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    def _abandon(self) -> None:
        for lane in self._lanes.values():
            lane.waiting.clear()
            if lane.turn:
                lane.turn.end()

    async def _hang_up(self) -> None:
        """Closing with unread input would reset the connection, and destroy the last messages."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_WAIT_S):
                while self._socket.awaits_close and not self._cycle.is_over:
                    self._socket.feed(await self._receive(_CLOSING_WAIT_S))

    # Reading

    async def _read_messages(self) -> None:
        socket, begun_at = self._socket, now()
        timeout_s = self._pipeline.settings.request_timeout
        while socket.is_open and not self._cycle.is_over:
            if self._cycle.is_backed_up:  # each message may cause another that it would not read
                await self._cycle.drained()
            was_between = not socket.unfinished_size
            messages = socket.feed(await self._receive(min(PING_INTERVAL_S, timeout_s)))
            if was_between or messages:
                begun_at = now()
            elif now() - begun_at > timeout_s:
                message = f"A message did not arrive within {timeout_s:g} s."
                raise GatewayError(408, "request_timeout", message)
            while messages:
                await self._accept(messages.pop(0))
            if not self._room.take(size := self._waiting_size + socket.unfinished_size):
                await self._room.wait_for(size)

    async def _receive(self, wait_s: float) -> bytes:
        try:
            async with asyncio.timeout(wait_s) as self._deadline:
                if self._unread:
                    await asyncio.sleep(0)
                else:
                    self._unread = (await self._cycle.receive()).get("body", b"")
            data, self._unread = self._unread[:_READ_AT_ONCE], self._unread[_READ_AT_ONCE:]
            return data
        except TimeoutError:
            if now() - self._used_at > LONGEST_IDLE_S and not self._tasks():
                self._close(_GOING_AWAY, "The socket was idle for too long.")
            self._socket.ping()
            return b""
        finally:
            self._deadline = None

    async def _accept(self, message: bytes) -> None:
        stream_id, offload, self._used_at = None, Offload(len(message)), now()
        try:
            event = await offload.run(partial(events.read_event, message, self._pipeline.settings))
            stream_id = event.pop("stream_id", None)
            create = await offload.run(partial(events.as_create, event))
            if self._waiting >= MOST_WAITING:
                problem = f"{MOST_WAITING} requests are waiting on this socket already."
                raise GatewayError(429, "rate_limit_exceeded", problem)
            lane = self._lane(stream_id)
        except GatewayError as error:
            self._send(events.error_event(error), stream_id)
            return
        lane.waiting.append((create, len(message)))
        self._waiting += 1
        self._waiting_size += len(message)
        lane.task = lane.task or asyncio.create_task(self._work_through(lane))

    def _lane(self, stream_id: str | None) -> _Lane:
        lane = self._lanes.pop(stream_id, None)
        if lane is None and len(self._lanes) >= MOST_LANES:
            if (idle := next((one for one in self._lanes.values() if not one.task), None)) is None:
                problem = f"{MOST_LANES} responses are in progress on this socket already."
                raise GatewayError(429, "rate_limit_exceeded", problem)
            self._drop(idle)
        lane = lane or _Lane(stream_id, BackendSocket(self._pipeline.dispatch.fleet))
        self._lanes[stream_id] = lane
        return lane

    def _drop(self, lane: _Lane) -> None:
        del self._lanes[lane.stream_id]
        self._histories.forget(self, lane.latest_id)
        lane.backend.close()

    def _tasks(self) -> list[asyncio.Task[None]]:
        return [lane.task for lane in self._lanes.values() if lane.task]

    # Answering

    async def _work_through(self, lane: _Lane) -> None:
        task = asyncio.current_task()
        assert task
        try:
            while lane.waiting and not task.cancelling():
                create, size = lane.waiting.popleft()
                self._waiting -= 1
                self._waiting_size -= size
                self._room.take(self._waiting_size + self._socket.unfinished_size)
                if not await self._may_start():
                    self._send(events.error_event(overloaded()), lane.stream_id)
                elif self._socket.is_open and not self._cycle.is_over:
                    await self._answer(lane, create)
        finally:
            lane.task, self._used_at = None, now()
        if self._is_retiring:
            self.retire()

    async def _may_start(self) -> bool:
        """In an overload, a request waits its team's turn just as one over HTTP does."""
        shedding, backlog = self._shedding, self._shedding.backlog
        if backlog.may_start() or not (lane := shedding.lane_of("POST", _PATH, self.headers)):
            return True
        if not backlog.must_refuse(lane):
            turn: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
            start, refuse = partial(turn.set_result, True), partial(turn.set_result, False)
            backlog.add(lane, WaitingRequest(now(), 0, start, refuse))
            if await asyncio.shield(turn):
                return True
        shedding.refusal(lane, _PATH, is_plain=True)
        return False

    async def _answer(self, lane: _Lane, create: events.Create) -> None:
        previous_id, settings = create.previous_id, self._pipeline.settings
        held = self._histories.find(self, previous_id) if previous_id else None
        history = (held or History(stored_id=previous_id)).joined(create.items)

        def hold(response_id: str, output: list[object]) -> None:
            self._histories.forget(self, lane.latest_id)
            self._histories.hold(self, response_id, history.followed_by(output))
            lane.latest_id = response_id

        reply = events.ReplyEvents(previous_id, hold, settings.max_reply_size)
        turn = lane.turn = Turn(self._socket, self._cycle, lane.stream_id, reply)
        client = turn.client(self._header_lines, create.body(history))
        client.backend_socket = lane.backend
        try:
            if create.generates:
                await self._pipeline.handle(client, ResponsesRequest)
            else:
                await self._pipeline.handle_warm_up(client)
        finally:
            turn.end()
            lane.turn = None

    def _send(self, event: Json, stream_id: str | None) -> None:
        self._socket.send([events.in_lane(encode(event), stream_id)])
