"""A team's own page of a list that the backend keeps for its whole account."""

from collections.abc import Awaitable, Callable
from urllib.parse import parse_qsl, urlencode

from gateway.errors import NO_RETRY, GatewayError, bad_field
from gateway.resources.ownership import Owners
from gateway.wire.jsoncodec import Json
from gateway.wire.paths import objects_in
from gateway.wire.stored_ids import Named

_MOST_PAGES = 100
# OpenAI's default and largest page sizes, by the kind of object.
_PAGE_SIZES = {"file": (10_000, 10_000)}
_USUAL_PAGE_SIZES = (20, 100)
_LARGEST_PAGE = 1000  # the most that Anthropic gives
_CURSORS = ("after", "before", "after_id", "before_id")  # OpenAI's and Anthropic's


async def own_page(
    owners: Owners, team: str, kind: str, query: str, fetch: Callable[[str], Awaitable[Json]]
) -> Json:
    """Read until the team's own entries fill a page. It shows no other id, even as a cursor."""
    asked = dict(parse_qsl(query))
    usual, most = _PAGE_SIZES.get(kind, _USUAL_PAGE_SIZES)
    limit = _limit(asked.get("limit", str(usual)), most)
    for name in _CURSORS:
        if name in asked:
            await owners.find_object(team, Named(kind, asked[name], name))
    is_backwards = {name.removesuffix("_id") for name in asked.keys() & _CURSORS} == {"before"}
    asked["limit"] = str(min(most, _LARGEST_PAGE))
    # The backend's own token could name another team's file, so a client's page is the gateway's:
    # the last entry that it was given, and when that was made, in case it is gone by now.
    made_at, _, given = asked.pop("page", "").removeprefix("page_").partition("_")

    found: dict[str, Json] = {}  # in the order of reading
    has_more = False
    for _ in range(_MOST_PAGES):
        page = await fetch(urlencode(asked))
        entries = [e for e in objects_in(page.get("data")) if isinstance(e.get("id"), str)]
        entries = entries[::-1] if is_backwards else entries
        ours = await owners.owned_ids(team, kind, [entry["id"] for entry in entries])
        for entry in (entry for entry in entries if entry["id"] in ours):
            if entry["id"] == given:
                found, given = {}, ""
            elif not given or str(entry.get("created_at")) <= made_at:
                found[entry["id"]] = entry
        has_more = bool(entries) and _turn_page(asked, page, entries, is_backwards=is_backwards)
        if (len(found) > limit and not given) or not has_more:
            break
    if has_more and not found:  # an empty page would pass for the end of the list
        message = f"None of the backend's next {_MOST_PAGES} pages holds anything of your team's."
        raise GatewayError(502, "list_too_long", message, headers=NO_RETRY)

    data = list(found.values())[:limit]
    data = data[::-1] if is_backwards else data
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    has_more = has_more or len(found) > limit
    listed: Json = {"object": "list", "data": data, "first_id": first, "last_id": last}
    if "next_page" in page:
        listed["next_page"] = f"page_{data[-1].get('created_at')}_{last}" if has_more else None
    return listed | {"has_more": has_more}


def _turn_page(
    asked: dict[str, str], page: Json, entries: list[Json], *, is_backwards: bool
) -> bool:
    """Set the query's cursor to the backend's next page, and return whether there is one."""
    if "has_more" in page or "next_page" not in page:
        name = ("before" if is_backwards else "after") + "_id" * _is_anthropics(entries)
        cursor = entries[-1]["id"] if page.get("has_more") is True else None
    else:
        name, cursor = "page", page["next_page"]
    if not isinstance(cursor, str) or asked.get(name) == cursor:
        return False
    asked[name] = cursor
    return True


def _is_anthropics(entries: list[Json]) -> bool:
    return "type" in entries[-1] and "object" not in entries[-1]


def _limit(text: str, most: int) -> int:
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= most):
        raise bad_field("limit", f"must be a whole number from 1 to {most}")
    return int(text)
