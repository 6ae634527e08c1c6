"""Timing a request's calls to models as its user felt them: one wait, however many attempts."""

from gateway.records.generation import Moments, time_call, time_decoding, time_hidden_reasoning
from gateway.records.record import drop_impossible_values
from gateway.records.timeline import Timeline, now
from gateway.upstream.attempt import Attempt


class CallTimer:
    __slots__ = ("_first", "_timeline", "held_until")

    def __init__(self, timeline: Timeline) -> None:
        self.held_until: float | None = None  # moderation kept the first tokens back until then
        self._timeline = timeline
        self._first: Moments | None = None

    def note_call(self, moments: Moments) -> None:
        self._first = self._first or moments

    def waited_in_queue(self, since: float) -> None:
        """A later attempt's wait joins the stage, and so is no part of the first one's prefill."""
        waited_s, first = now() - since, self._first
        if first and first.sent:
            self._first = Moments(first.started + waited_s, first.sent + waited_s)
        earlier_ms = self._timeline.record.stages_ms.get("queue", 0)
        self._timeline.stage("queue", since - earlier_ms / 1000)

    def time_opening(self, attempt: Attempt) -> None:
        """Note the stages that are over by the first token, for a stream's headers."""
        if first_token := attempt.call.moments.first_token:
            self._time(self._moments(attempt, ended=None), first_token, was_shown=True)

    def time_whole(self, attempt: Attempt, *, has_output: bool) -> None:
        timeline, record = self._timeline, self._timeline.record
        attempt.note_outcome(record)
        drop_impossible_values(record)
        timeline.own_s += attempt.own_s
        attempt.own_s = 0.0
        moments = self._moments(attempt, ended := attempt.call.moments.ended or now())
        was_shown = has_output or record.outcome not in ("blocked", "error")
        self._time(moments, ended, was_shown=was_shown)
        if attempt.whole_reply is not None:  # the tokens were not seen arriving
            record.stages_ms.pop("decode", None)
            record.starts_ms.pop("decode", None)
            timeline.mark_estimated("prefill")
        elif record.outcome == "ok" and not (self.held_until and record.streamed):
            time_decoding(timeline, moments)  # a held stream was read in bursts
        if record.reasoning_tokens and record.outcome == "ok":
            time_hidden_reasoning(timeline, moments, attempt.speed.decode_tps)

    def _moments(self, attempt: Attempt, ended: float | None) -> Moments:
        """The user's wait began with the first attempt, whichever one answered."""
        own, first = attempt.call.moments, self._first or attempt.call.moments
        felt = Moments(first.started or own.started or now(), first.sent or own.sent)
        felt.first_token, felt.first_answer, felt.ended = own.first_token, own.first_answer, ended
        return felt

    def _time(self, moments: Moments, until: float, *, was_shown: bool) -> None:
        time_call(self._timeline, moments, until)
        if moments.first_answer and was_shown:
            self._timeline.first_answer(max(moments.first_answer, self.held_until or 0))
