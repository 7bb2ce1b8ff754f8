"""Renders the HTML templates of this package."""

import base64

import jinja2

from pipeline.runtime.escaping import escape_control_characters

ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("model", "reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_template(template_name: str, **context: object) -> bytes:
    """Return the page as UTF-8, with the markup and control characters in `context` escaped."""
    return escape_control_characters(ENVIRONMENT.get_template(template_name).render(context)).encode()


def create_data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
