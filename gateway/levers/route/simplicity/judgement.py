"""What a router says of one turn."""

from typing import Final, NamedTuple


class Judgement(NamedTuple):
    score: float  # from 0 to 1; the higher, the safer it is to send small
    reason: str  # never quotes the turn

    def doubted(self, factor: float, reason: str) -> "Judgement":
        return Judgement(self.score * factor, f"{self.reason}, but {reason}")


NO_EVIDENCE: Final = Judgement(0.0, "nothing shows it to be simple")
