"""A page with players, as one HTML file that needs no other."""

import base64
import hashlib
from pathlib import Path

import jinja2

from lease_envs.apps.player.viewer import STATIC

_HERE = Path(__file__).parent


def _style() -> str:
    files = STATIC / "player.css", _HERE / "static" / "report.css"
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


def _script() -> str:
    """Concatenate the player's JavaScript modules."""
    names = ("elements", "scales", "plots", "paths", "overview", "pictures", "player")
    files = *(STATIC / f"{name}.js" for name in names), _HERE / "static" / "report.js"
    lines = (line for file in files for line in file.read_text(encoding="utf-8").splitlines())
    return "\n".join(line for line in lines if not line.startswith("import "))


def render(template: str, **values: object) -> bytes:
    """Render a template that extends standalone.html. `values` must include the viewer's
    `setup`."""
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    script = _script()
    page = pages.get_template(template).render(
        **values,
        style=_style(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode(errors="replace")
