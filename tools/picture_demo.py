"""Write docs/demo.svg: the terminal at one moment of a real `criproxy demo pulls`. Needs tmux."""

import io
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.text import Text

PICTURE = Path(__file__).resolve().parent.parent / "docs/demo.svg"
COLUMNS = 118
PATIENCE_SECONDS = 60


def capture() -> str:
    """The first screen on which one pull is done, one is paused and one is downloading."""
    with tempfile.TemporaryDirectory() as folder:
        tmux = ["tmux", "-u", "-S", f"{folder}/tmux", "-f", "/dev/null"]
        demo = [sys.executable, "-m", "criproxy", "demo", "pulls"]
        subprocess.run([*tmux, "new-session", "-d", "-x", str(COLUMNS), "-y", "40", *demo], check=True)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            screen = subprocess.check_output([*tmux, "capture-pane", "-e", "-p"], text=True)
            if "dns:1  done" in screen and re.search(r"[2-7]\d% of 400", screen):
                return screen.rstrip()  # the demo ends by itself, and tmux with it
            time.sleep(0.02)
    sys.exit("the demo never showed that moment")


console = Console(record=True, width=COLUMNS, file=io.StringIO(), color_system="truecolor")
console.print(Text.from_ansi(capture()))
# The picture must load nothing from elsewhere.
PICTURE.write_text(re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="criproxy demo"), flags=re.S))
