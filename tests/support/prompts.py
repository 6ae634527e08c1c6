"""Teaching a planner a template, and reading what it then sends."""

from itertools import count

from tests.support.policies import Planning, system, user

MOVE = "prefix: {move_volatile: true}"
RULES = "\n".join(f"- Orders of kind {n} ship from depot {n % 7} within a week." for n in range(40))
NAMES = ["Ada Lovelace", "Bo", "Chidi Okafor", "Dana", "Emil", "Farah", "Gus", "Hana"]

_conversations = count()


class Moving(Planning):
    def __init__(self, levers=MOVE, **options):
        super().__init__(levers, **options)

    def messages(self, text, turns=None, team="a"):
        """Without `turns`, it is a new conversation."""
        texts = [text] if isinstance(text, str) else text
        opening = [system(piece) if isinstance(piece, str) else piece for piece in texts]
        turns = turns or [user(f"Question {next(_conversations)}")]
        return self.plan(team=team, messages=[*opening, *turns]).request.items

    def text(self, text, turns=None, team="a"):
        return self.messages(text, turns, team)[0]["content"]

    def taught(self, template, values=NAMES):
        """What is sent for the last of the values, each put in the place of `NAME` in turn."""
        return [self.text(template.replace("NAME", value)) for value in values][-1]


def is_lifted(sent):
    """Whether the rules no longer end the text."""
    return RULES in sent and not sent.endswith(RULES)
