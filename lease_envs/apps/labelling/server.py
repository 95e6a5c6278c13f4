"""The labelling page's routes."""

import base64
import io
import ipaddress
import socket
import threading
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any
from urllib.parse import urlsplit

from lease_envs.apps.labelling.collector import LabelCollector
from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.csv_labels import COLUMNS, Pair, Row, parse_row
from lease_envs.tasks import pictures
from lease_envs.tasks.clips import Channel, Draw, Frames, draw_image

try:
    import flask
    from werkzeug.exceptions import HTTPException
except ImportError as error:
    raise LeaseError(
        'The labelling page needs the label extra. In the lease-rl folder: pip install ".[label]"'
    ) from error

HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _is_own_name(name: str, host: str) -> bool:
    """Another site can point its own name at this machine, but cannot borrow an address."""
    try:
        return ipaddress.ip_address(name) is not None
    except ValueError:
        return name in ("localhost", host.lower(), socket.gethostname().lower())


def _refuse_other_sites(host: str) -> None:
    request = flask.request
    opened = request.path == "/" and request.headers.get("Sec-Fetch-Mode") == "navigate"
    if not (
        _is_own_name(urlsplit(request.host_url).hostname or "", host)
        and request.origin in (None, request.host_url.rstrip("/"))
        and (opened or request.headers.get("Sec-Fetch-Site") in (None, "same-origin", "none"))
    ):
        flask.abort(
            403, "This page answers only itself. Open the address that `lease label` printed."
        )


def _image_address(draw: Draw, observation: Any) -> str:
    image, content = draw_image(draw, observation), io.BytesIO()
    image.thumbnail((2 * pictures.WIDTH, 2 * pictures.HEIGHT))
    image.save(content, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def create_app(
    name: str,
    data: Transitions,
    collector: LabelCollector,
    channels: Sequence[Channel],
    frames: Frames | None = None,
    draw: Draw | None = None,
    host: str = "127.0.0.1",
) -> flask.Flask:
    app = flask.Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 4096
    drawing = threading.Lock()

    def clip(start: int, length: int) -> dict[str, Any]:
        rows = slice(start, start + length)
        found: dict[str, Any] = {"values": data.inputs(rows).T.tolist()}
        with drawing:
            if draw is not None:
                found["images"] = [_image_address(draw, row) for row in data.observations[rows]]
            elif frames is not None:
                found["shapes"] = frames(rows)
        return found

    def showing(pair: Pair | None, **more: Any) -> flask.Response:
        clips = [clip(start, pair.length) for start in collector.first_rows(pair)] if pair else []
        shown = asdict(pair) if pair else None
        return flask.jsonify(pair=shown, clips=clips, status=collector.status(), **more)

    def then_refit(response: flask.Response) -> flask.Response:
        response.call_on_close(collector.refit)  # Afterwards, so that it cannot slow the reply.
        return response

    def posted_row(**defaults: str) -> Row:
        body = flask.request.get_json()
        try:
            cells = {**defaults, **body, **body["pair"]}
            return parse_row([str(cells[column]) for column in COLUMNS], data)
        except (KeyError, TypeError, ValueError) as error:
            flask.abort(400, f"Send the pair as it was shown, and what is preferred: {error}")

    app.before_request(lambda: _refuse_other_sites(host))

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(HEADERS)
        return response

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> tuple[dict[str, Any], int]:
        return {"error": error.description}, error.code or 400

    @app.errorhandler(LeaseError)
    @app.errorhandler(OSError)
    def fail(error: Exception) -> tuple[dict[str, Any], int]:
        return {"error": str(error)}, 500

    @app.get("/")
    def page() -> flask.Response:
        return app.send_static_file("index.html")

    @app.get("/api/setup")
    def setup() -> dict[str, Any]:
        return {
            "name": name,
            "channels": [*map(asdict, channels)],
            "pictures": draw is not None or frames is not None,
            "canvas": [pictures.WIDTH, pictures.HEIGHT, pictures.BACKGROUND],
        }

    @app.get("/api/pair")
    def pair() -> flask.Response:
        return showing(collector.next_pair())

    @app.post("/api/answer")
    def answer() -> flask.Response:
        row = posted_row()
        stored = collector.answer(row.pair, row.preferred)
        return then_refit(showing(collector.next_pair(), stored=stored))

    @app.post("/api/undo")
    def undo() -> flask.Response:
        pair = posted_row(preferred="skip").pair
        removed = collector.undo(pair)
        return then_refit(showing(pair, removed=removed))

    return app
