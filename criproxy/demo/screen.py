"""How the demo looks: colour on a terminal, plain lines in a pipe."""

from rich.console import Console
from rich.padding import Padding
from rich.rule import Rule
from rich.syntax import Syntax
from rich.text import Text

from criproxy.core.text import inert

_WIDEST = 110
_INDENT = "    "


class Screen:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._console.width = min(self._console.width, _WIDEST) if self.is_terminal else _WIDEST

    @property
    def is_terminal(self) -> bool:
        return self._console.is_terminal

    def title(self, name: str, summary: str) -> None:
        self._line(Text.assemble((name, "bold"), (f": {summary}", "dim")))

    def heading(self, title: str) -> None:
        self._console.print()
        if self.is_terminal:
            self._console.print(Rule(Text(title, "bold cyan"), align="left", style="cyan"))
        else:
            self._line(Text(f"== {title}"))

    def say(self, prose: str) -> None:
        text = Text(inert(prose))
        text.highlight_regex(r"`[^`]+`", "cyan")
        self._console.print()
        for line in text.wrap(self._console, self._console.width):
            line.rstrip()
            self._line(line)

    def seen(self, fact: str) -> None:
        mark = "✓" if self.is_terminal and self._console.encoding == "utf-8" else "ok:"
        self._line(Text.assemble(_INDENT, (mark, "bold green"), " ", inert(fact)))

    def command(self, line: str) -> None:
        self._line(Text.assemble(_INDENT, ("$ ", "dim"), (line, "bold")))

    def output(self, text: str) -> None:
        for line in text.splitlines():
            self._line(Text(_INDENT + inert(line) if line else ""))

    def yaml(self, name: str, text: str) -> None:
        self._line(Text(f"{_INDENT}# {name}", "dim"))
        if self.is_terminal:
            code = Syntax(text.rstrip(), "yaml", theme="ansi_dark", word_wrap=True)
            self._console.print(Padding.indent(code, len(_INDENT)))
        else:
            self.output(text)

    def _line(self, text: Text) -> None:
        self._console.print(text, soft_wrap=True)
