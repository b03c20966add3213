"""The manual's commands and snippets work, and its references are whole."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from helpers import python
from PIL import Image

from semint.cli import app
from semint.training import config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```(\w+)\n(.*?)```", re.DOTALL)


def semint_arguments(line):
    return (
        shlex.split(match[1], comments=True)
        if (match := re.search(r"(?:^|/|-m )semint(?:\.cli)? (.*)", line))
        else None
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_snippets(page, cli, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(scenes[1].pixels).resize((600, 600)).save("photo.jpg")
    for skipped, language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            compile(code, page.name, "exec") if skipped else python(code, cwd=tmp_path)
        elif language == "toml":
            Path("snippet.toml").write_text(code)
            config.read_config("snippet.toml")
        for line in code.splitlines() if language == "sh" else ():
            if arguments := semint_arguments(line):
                context = COMMANDS[arguments[0]].make_context(arguments[0], arguments[1:])
                if not skipped:
                    fewer = ["-n", 500] if "n" in context.params and "-n" not in arguments else []
                    quicker = ["--seconds", 0.01] if "seconds" in context.params else []
                    status, _, err = cli(*arguments, *fewer, *quicker)
                    assert status == 0, f"{line}: {err}"
            elif not skipped:
                program, script, *rest = shlex.split(line)
                assert program == "python"
                subprocess.run(
                    [sys.executable, ROOT / script, *rest], check=True, capture_output=True, env=os.environ
                )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_reference_names_every_command_option_and_setting():
    text = (ROOT / "docs" / "reference.md").read_text()
    for name, command in COMMANDS.items():
        (row,) = re.findall(rf"^\| `semint {name}\b.*", text, re.MULTILINE)
        shared = text.partition("Shared options")[2].partition("##")[0]
        for parameter in command.params:
            if parameter.opts[0].startswith("-"):
                assert any(re.search(rf"{option}\b", row + shared) for option in parameter.opts), (
                    name,
                    parameter.opts,
                )
    for record in (config.Config, config.GeneratorConfig, config.EncoderConfig, config.FactorConfig):
        assert [field for field in record.model_fields if not re.search(rf"[`\[]{field}[`\]]", text)] == []
