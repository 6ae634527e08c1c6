"""The policy keys of `pass_through`."""

from typing import Literal

from gateway.policy.values import Keyword, Many, Name, Section

PassedApi = Literal["audio", "images", "files", "vector_stores", "batches"]


class PassThrough(Section):
    backend: Name | None = None
    """The default backend, if left out."""
    apis: Many[Keyword[PassedApi]] = ()
    """The APIs that the team may call. Moderation is the only lever that applies to them."""
    shared_ids: Many[Name] = ()
    """Ids made elsewhere that the team may name. Each is a 404 for teams that do not list it."""
