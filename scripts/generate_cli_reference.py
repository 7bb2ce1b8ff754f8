"""Generate docs/cli.md from the click commands in cli.py: python -m scripts.generate_cli_reference"""

import inspect
import re
from pathlib import Path

import click

import cli

PROGRAM_NAME = "rwmn-cli"
PAGE_PATH = Path(__file__).parents[1] / "docs/cli.md"
GENERATED_NOTICE = "<!-- Generated from cli.py by `python -m scripts.generate_cli_reference`. Do not edit. -->"


def render_reference() -> str:
    """Return the Markdown page: an index of the commands, and a section for each."""
    group_context = click.Context(cli.main, info_name=PROGRAM_NAME, **cli.main.context_settings)
    index_rows = ["| Command | Purpose |", "|---|---|"]
    sections = []
    for name, command in cli.main.commands.items():
        index_rows.append(f"| [`{name}`](#{name}) | {_escape_cell(command.get_short_help_str(limit=200))} |")
        sections.append(_render_command(click.Context(command, parent=group_context, info_name=name)))
    return "\n\n".join(["# Command line", GENERATED_NOTICE, "\n".join(index_rows), *sections]) + "\n"


def _render_command(context: click.Context) -> str:
    command = context.command
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    description = re.sub(r"Example: (.*)", r"Example: `\1`", inspect.cleandoc(command.help or ""))
    paragraphs = [f"## {context.info_name}", f"`{usage}`", description]
    option_rows = [_render_option(option, context) for option in command.params if isinstance(option, click.Option)]
    if option_rows:
        paragraphs.append("\n".join(["| Flag | Description | Default and range |", "|---|---|---|", *option_rows]))
    return "\n\n".join(paragraphs)


def _render_option(option: click.Option, context: click.Context) -> str:
    signature = " / ".join([*option.opts, *option.secondary_opts])
    if not option.is_flag:
        signature += f" {option.make_metavar(context)}"
    extras = dict(option.get_help_extra(context))
    if isinstance(option.show_default, str):
        extras["default"] = option.show_default  # without the parentheses that click adds
    cells = [f"`{signature}`", option.help or "", "; ".join(map(str, extras.values()))]
    return f"| {' | '.join(map(_escape_cell, cells))} |"


def _escape_cell(text: str) -> str:
    return text.replace("|", r"\|")


if __name__ == "__main__":
    PAGE_PATH.write_text(render_reference(), encoding="utf-8")
