"""Prefect's ASGI app, wrapped to serve reports, retry on a busy database and refuse pausing."""

import asyncio
import base64
import hmac
import json
import os
import re
from contextlib import suppress
from pathlib import Path

from prefect.server.api import server as prefect_server
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stillhouse.flows.server.lifecycle import REPORT_DIRECTORY

RETRY_DELAYS_SECONDS = (0.16, 0.2, 0.27, 0.4, 0.8)
PAUSE_REFUSED_MESSAGE = (
    "A run cannot be paused. Cancel it: the next run goes on from where it stopped."
)


def create_app() -> ASGIApp:
    prefect_app = prefect_server.create_app()
    _add_refresh_script(Path(os.environ["PREFECT_SERVER_UI_STATIC_DIRECTORY"]))

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await prefect_app(scope, receive, send)
        request = Request(scope, receive)
        if report_match := re.fullmatch(r"/report/([0-9a-f-]{36})", scope["path"]):
            return await _create_report_response(request, report_match[1])(scope, receive, send)
        if not _is_authorized(request):  # Prefect answers these, so their body is not buffered
            return await prefect_app(scope, receive, send)
        body = await request.body()
        if scope["path"].endswith("/set_state") and _is_pause_request(body):
            return await JSONResponse({"detail": PAUSE_REFUSED_MESSAGE}, 409)(scope, receive, send)
        for delay in RETRY_DELAYS_SECONDS:
            if await _try_request(prefect_app, dict(scope), _replay_body(body, receive), send):
                return None
            await asyncio.sleep(delay)
        return await prefect_app(scope, _replay_body(body, receive), send)

    return handle_request


def _add_refresh_script(ui_directory: Path) -> None:
    """Add refresh.js to the workspace's copy of Prefect's UI, unless it is there already."""
    script = f"<script>{Path(__file__).with_name('refresh.js').read_text()}</script>"
    for page in ui_directory.glob("**/index.html"):
        html = page.read_text(encoding="utf-8")
        if script not in html:
            page.write_text(html.replace("<head>", f"<head>{script}", 1), encoding="utf-8")


def _replay_body(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_body() -> Message:
        return unread.pop() if unread else await receive()

    return receive_body


async def _try_request(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> bool:
    """Return False, and send nothing, on a 503: SQLite was busy. The UI would not retry it."""
    is_busy = False

    async def send_unless_busy(message: Message) -> None:
        nonlocal is_busy
        is_busy = is_busy or message.get("status") == 503
        if not is_busy:
            await send(message)

    try:
        await app(scope, receive, send_unless_busy)
    except Exception:  # Starlette re-raises the error that it has answered with a 503
        if not is_busy:
            raise
    return not is_busy


def _is_pause_request(body: bytes) -> bool:
    with suppress(ValueError, LookupError, TypeError):
        return json.loads(body)["state"]["type"] == "PAUSED"
    return False


def _is_authorized(request: Request) -> bool:
    """The password contains a colon, so a browser's login form may send it after a user name."""
    password = os.environ["PREFECT_SERVER_API_AUTH_STRING"].encode()
    with suppress(ValueError):
        header = request.headers.get("authorization", "")
        credentials = base64.b64decode(header.removeprefix("Basic "))
        candidates = (credentials, credentials.partition(b":")[2])
        return any(hmac.compare_digest(password, candidate) for candidate in candidates)
    return False


def _create_report_response(request: Request, report_id: str) -> Response:
    if not _is_authorized(request):
        headers = {"WWW-Authenticate": 'Basic realm="Stillhouse"'}
        return PlainTextResponse("Give the UI's password, with any user name.", 401, headers)
    report_file = REPORT_DIRECTORY / f"{report_id}.html"
    if not report_file.exists():
        return PlainTextResponse("This report has been pruned. DVC's cache may have it.", 404)
    return FileResponse(report_file, headers={"Content-Security-Policy": "sandbox"})
