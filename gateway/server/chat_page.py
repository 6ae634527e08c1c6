"""/chat: an example client, in one file with no build step."""

from importlib.resources import files

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

router = APIRouter()

_ONLY_THIS_GATEWAY = (
    "default-src 'none'; connect-src 'self'; img-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


@router.get("/chat")
async def chat_page() -> HTMLResponse:
    page = files("gateway.server").joinpath("chat.html").read_bytes()
    return HTMLResponse(page, headers={"content-security-policy": _ONLY_THIS_GATEWAY})
