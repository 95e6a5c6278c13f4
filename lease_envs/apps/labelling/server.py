"""The labelling page's routes."""

import ipaddress
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from lease_envs.apps.labelling.question_sources import Cells, QuestionSource
from lease_envs.apps.player.viewer import STATIC
from lease_envs.base.errors import LeaseError, missing_extra

try:
    import flask
    from werkzeug.exceptions import HTTPException
except ImportError as error:
    raise missing_extra("label", error) from error

LABELS_BEFORE_ENDINGS = 5
"""By then the person knows what the clips look like."""
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _is_own_name(name: str, host: str) -> bool:
    """Return whether a Host header names this machine. That guards against DNS rebinding."""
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


@contextmanager
def _understood() -> Iterator[None]:
    try:
        yield
    except LeaseError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        flask.abort(400, f"Send the question as it was shown, and the answer: {error}")


def create_app(
    main: QuestionSource,
    endings: QuestionSource | None,
    *,
    setup: Mapping[str, Any],
    session: str,
    host: str,
) -> flask.Flask:
    """Make the page's Flask app.

    `session` identifies the data and the label file. It goes out with each question, and an answer
    that comes back with another is refused. Only a client that asks for `endings` gets them.
    """
    app = flask.Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 4096
    app.register_blueprint(flask.Blueprint("player", __name__, STATIC, "/player"))

    def require_session(found: object) -> None:
        if found not in (None, session):
            flask.abort(
                409,
                "Nothing was saved: `lease label` now runs on other data or another file. "
                "Reload this page.",
            )

    def camera() -> str | None:
        return setup["camera"] and flask.request.args.get("camera", setup["camera"])

    def question(again: tuple[QuestionSource, Cells] | None) -> dict[str, Any]:
        """Return the question that `again` names, or else a new one."""
        status = main.status()
        source = main
        shown = None
        if again:
            source, cells = again
            shown = source.show(cells, camera())
        elif endings and "endings" in flask.request.args:
            ending = endings.next(camera()) if status["labels"] >= LABELS_BEFORE_ENDINGS else None
            if ending and ending.subject:
                source = endings
                shown = ending
        subject, clips = shown or main.next(camera())
        asked = {source.form.asks: subject and subject | {"session": session}}
        return asked | {"form": source.form._asdict(), "clips": clips, "status": status}

    def reply(content: Mapping[str, Any], changed: bool = False) -> flask.Response:
        response = flask.jsonify(content)
        chosen = camera()
        response.call_on_close(lambda: main.after_reply(chosen, changed))
        return response

    def after_change(again: tuple[QuestionSource, Cells] | None, **outcome: bool) -> flask.Response:
        """Confirm a change to the file, even if the next question cannot be shown."""
        try:
            content = question(again)
        except (LeaseError, OSError) as error:
            saved = "That was saved. " * any(outcome.values())
            problem = f"{saved}The page cannot go on: {error}"
            content = {main.form.asks: None, "clips": [], "problem": problem}
        return reply(content | outcome, changed=True)

    def posted(answer: str | None = None) -> tuple[QuestionSource, Cells, str | None]:
        """Return the request's source, its cells with `answer` as a default, and its tab."""
        body = flask.request.get_json()
        source = endings if endings and endings.form.asks in body else main
        cells = {source.form.answers: answer, **body, **body[source.form.asks]}
        require_session(cells.get("session"))
        return source, {key: str(value) for key, value in cells.items()}, body.get("tab")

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
    def settings() -> dict[str, object]:
        return {**setup, **main.form._asdict(), "session": session}

    @app.get("/api/pair")
    def pair() -> flask.Response:
        return reply(question(None))

    @app.post("/api/show")
    def show() -> flask.Response:
        with _understood():
            source, cells, _ = posted("skip")
            return reply(question((source, cells)))

    @app.post("/api/answer")
    def answer() -> flask.Response:
        with _understood():
            source, cells, tab = posted()
            receipt = source.answer(cells, tab)
        return after_change(None, **receipt._asdict())

    @app.get("/api/answers")
    def answers() -> dict[str, object]:
        return {
            "answers": [
                given._asdict()
                | {"subject": given.subject | {"session": session}, "form": source.form._asdict()}
                for source in filter(None, [main, endings])
                for given in source.review()
            ]
        }

    @app.post("/api/change")
    def change() -> flask.Response:
        with _understood():
            source, cells, _ = posted()
            source.change(cells)
        return after_change((source, cells), changed=True)

    @app.post("/api/undo")
    def undo() -> flask.Response:
        with _understood():
            source, cells, tab = posted("skip")
            removed = source.undo(cells, tab)
        return after_change((source, cells) if removed or tab is None else None, removed=removed)

    return app
