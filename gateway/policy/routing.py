"""The policy keys of the route lever."""

from collections.abc import Iterator

from gateway.policy.values import Name, Section


class Route(Section):
    simple: Name | None = None
    """The model that answers simple requests."""

    def named_models(self) -> Iterator[tuple[str, str]]:
        """Each key that names a model, with that name."""
        if self.simple:
            yield "simple", self.simple

    def fault(self) -> str | None:
        """What is wrong with the section once the defaults are merged in."""
        return None if self.simple else "needs 'simple'"
