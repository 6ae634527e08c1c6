"""What a Responses request refers to in the backend's own storage."""

from gateway.wire.resources.ids import is_looked_up
from gateway.wire.responses.request import ResponsesRequest


def conversation_id(request: ResponsesRequest) -> str | None:
    given = request.body.get("conversation")
    given = given.get("id") if isinstance(given, dict) else given
    return given if isinstance(given, str) else None


def referred_item_ids(request: ResponsesRequest) -> list[str]:
    """Items that the backend has to look up, since the request holds only their ids."""
    return [
        item["id"]
        for item in request.items
        if isinstance(item.get("id"), str) and is_looked_up(item)
    ]
