"""The labelling page's routes."""

import ipaddress
import socket
from dataclasses import asdict
from typing import Any
from urllib.parse import urlsplit

from lease_envs.apps.labelling.collector import LabelCollector
from lease_envs.apps.labelling.lookahead import Lookahead
from lease_envs.apps.labelling.questions import Subject, subject_of
from lease_envs.apps.player.viewer import STATIC, Viewer
from lease_envs.base.errors import LeaseError
from lease_envs.base.extras import missing_extra
from lease_envs.feedback.csv_labels import Rating, Row

try:
    import flask
    from werkzeug.exceptions import HTTPException
except ImportError as error:
    raise missing_extra("label", error) from error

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


def create_app(
    name: str, collector: LabelCollector, viewer: Viewer, session: str, host: str = "127.0.0.1"
) -> flask.Flask:
    """`session` stands for the data and the file. It goes out with each question, and an answer
    that comes back with another is refused."""
    app = flask.Flask(__name__)
    questions = collector.questions
    ahead = Lookahead(collector, viewer)
    app.config["MAX_CONTENT_LENGTH"] = 4096
    app.register_blueprint(flask.Blueprint("player", __name__, STATIC, "/player"))

    def require_session(found: object) -> None:
        if found not in (None, session):
            flask.abort(
                409,
                "Nothing was saved: `lease label` now runs on other data or another file. "
                "Reload this page.",
            )

    def showing(subject: Subject | None = None, **outcome: bool) -> flask.Response:
        """A reply with `subject`, or else with a new question."""
        camera = flask.request.args.get("camera", viewer.camera) if viewer.camera else None
        subject, clips = ahead.show(subject, camera) if subject else ahead.next(camera)
        asked = {questions.asks: subject and asdict(subject) | {"session": session}}
        response = flask.jsonify(**asked, clips=clips, status=collector.status(), **outcome)
        response.call_on_close(lambda: ahead.prepare(camera))
        return response

    def after_change(subject: Subject | None, **outcome: bool) -> flask.Response:
        """The file has changed, so the reply must say so even if nothing more can be shown."""
        try:
            response = showing(subject, **outcome)
        except (LeaseError, OSError) as error:
            saved = "That was saved. " * any(outcome.values())
            problem = f"{saved}The page cannot go on: {error}"
            response = flask.jsonify(
                {questions.asks: None, "clips": [], "problem": problem} | outcome
            )
        response.call_on_close(collector.refit)  # Afterwards, so that it cannot slow the reply.
        return response

    def posted(answer: str | None = None) -> tuple[Row | Rating, str | None]:
        """The row, with `answer` if the request holds none, and the tab that sent it."""
        body = flask.request.get_json()
        try:
            cells = {questions.answers: answer, **body, **body[questions.asks]}
            require_session(cells.get("session"))
            return questions.parse({k: str(v) for k, v in cells.items()}), body.get("tab")
        except (KeyError, TypeError, ValueError) as error:
            flask.abort(400, f"Send the {questions.asks} as it was shown, and the answer: {error}")

    app.before_request(lambda: _refuse_other_sites(host))
    app.before_request(lambda: require_session(flask.request.args.get("session")))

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
    def setup() -> dict[str, object]:
        asking = {"mode": questions.mode, "asks": questions.asks, "answers": questions.answers}
        return {"name": name, "session": session, **asking, **viewer.setup()}

    @app.get("/api/pair")
    def pair() -> flask.Response:
        return showing()

    @app.post("/api/show")
    def show() -> flask.Response:
        return showing(subject_of(posted("skip")[0]))

    @app.post("/api/answer")
    def answer() -> flask.Response:
        stored, own = collector.answer(*posted())
        return after_change(None, stored=stored, own=own)

    @app.post("/api/undo")
    def undo() -> flask.Response:
        row, tab = posted("skip")
        removed = collector.undo(row, tab)
        return after_change(subject_of(row) if removed or tab is None else None, removed=removed)

    return app
