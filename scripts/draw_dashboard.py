"""Remakes docs/images/dashboard.svg from what `warptune tune gemm` draws in an 80x24 terminal, late in its run."""

import os
import re
import sys
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

import pexpect
import pyte

TARGET = Path(__file__).parents[1] / "docs/images/dashboard.svg"
COLUMNS, ROWS = 80, 24
CELL_WIDTH, CELL_HEIGHT, MARGIN = 8.4, 19, 16
SHOWN_AT_PERCENT = 70
COLOURS = {"default": "#d8dee9", "green": "#a3d18c", "brown": "#ebcb8b", "red": "#e5747f"}
BAR_OPACITY = {"\N{FULL BLOCK}": 1, "\N{LIGHT SHADE}": 0.2}


def capture() -> list[tuple[str, pyte.screens.Char]]:
    """Each line of the screen, with its first cell: the dashboard styles whole lines."""
    screen = pyte.Screen(COLUMNS, ROWS)
    stream = pyte.ByteStream(screen)
    stream.feed(b"$ warptune tune gemm\r\n")
    with tempfile.TemporaryDirectory() as folder:
        env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
        env |= {"TERM": "xterm", "PYTHONIOENCODING": "utf-8", "WARPTUNE_CACHE_DIR": f"{folder}/cache"}
        command = ["-m", "warptune.cli", "tune", "gemm"]
        child = pexpect.spawn(sys.executable, command, cwd=folder, env=env, dimensions=(ROWS, COLUMNS), timeout=300)
        try:
            while percent_done(screen) < SHOWN_AT_PERCENT or any(" idle" in line for line in screen.display):
                stream.feed(child.read_nonblocking(1 << 16))
                while child.expect([rb"(?s).+", pexpect.TIMEOUT], timeout=0.05) == 0:  # the rest of the frame
                    stream.feed(child.after)
        finally:
            child.sendintr()
            child.expect(pexpect.EOF)
    return [(screen.display[row].rstrip(), screen.buffer[row][0]) for row in range(screen.cursor.y + 1)]


def percent_done(screen: pyte.Screen) -> int:
    match = re.search(r"^tuning .* (\d+)% ", "\n".join(screen.display), re.MULTILINE)
    return int(match[1]) if match else 0


def draw_line(row: int, line: str, style: pyte.screens.Char) -> str:
    """Every word is placed and stretched to its cells, so that columns line up in any font."""
    y, parts = MARGIN + row * CELL_HEIGHT, []
    for word in re.finditer("\N{FULL BLOCK}+|\N{LIGHT SHADE}+|[^ ]+", line):
        x, width = f"{MARGIN + word.start() * CELL_WIDTH:.1f}", f"{len(word[0]) * CELL_WIDTH:.1f}"
        if opacity := BAR_OPACITY.get(word[0][0]):
            parts.append(f'<rect x="{x}" y="{y + 2}" width="{width}" height="15" opacity="{opacity}"/>')
        else:
            parts.append(f'<text x="{x}" y="{y + 14}" textLength="{width}">{escape(word[0])}</text>')
    weight = "bold" if style.bold else "normal"
    return f'<g fill="{COLOURS.get(style.fg, COLOURS["default"])}" font-weight="{weight}">{"".join(parts)}</g>'


def main() -> None:
    lines = capture()
    width, height = round(COLUMNS * CELL_WIDTH) + 2 * MARGIN, len(lines) * CELL_HEIGHT + 2 * MARGIN
    picture = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="14">',
        "<title>The dashboard of warptune tune gemm</title>",
        f'<rect width="{width}" height="{height}" rx="8" fill="#1f2430"/>',
        *(draw_line(row, *line) for row, line in enumerate(lines) if line[0]),
        "</svg>\n",
    ]
    TARGET.write_text("\n".join(picture), "utf-8")


if __name__ == "__main__":
    main()
