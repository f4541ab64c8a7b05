"""Draws our speed as a multiple of llama.cpp's, from the `--json` files of several races."""

import json
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import click

# There is no background, so these must be legible on white and on black.
_TEXT, _OURS, _PEER = "#737b85", "#2f81f7", "#d9730d"
_WIDTH, _BARS_LEFT, _BARS_WIDTH = 790, 110, 410
_ROW, _BAR = 20, 14


@click.command()
@click.argument("reports", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--output", default="docs/performance.svg", show_default=True, type=click.Path(path_type=Path)
)
def plot(reports: tuple[Path, ...], output: Path) -> None:
    """Each of REPORTS becomes a group of bars, in their order."""
    output.write_text(draw([json.loads(path.read_text()) for path in reports]))


def draw(races: list[dict[str, Any]]) -> str:
    ratios = [pair["ours"] / pair["peer"] for race in races for pair in race["scores"].values()]
    unit = _BARS_WIDTH / max(1, *ratios)
    title = "mlserver-llm's speed as a multiple of llama.cpp's"
    parts = [
        _text(0, 16, title, 'font-size="16" font-weight="bold"'),
        _mark(_WIDTH - 150, 2),
        _text(_WIDTH - 142, 16, "llama.cpp, at 1x"),
    ]
    y = 24
    for race in races:
        y += _ROW + 6
        parts.append(_text(0, y, _heading(race), 'font-weight="bold"'))
        for workload, pair in race["scores"].items():
            y += _ROW
            parts += _row(y, workload, pair["ours"], pair["peer"], unit)
    size = f'width="{_WIDTH}" height="{y + 10}" viewBox="0 0 {_WIDTH} {y + 10}"'
    style = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{_TEXT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>'
    return "\n".join([opening, f"<title>{title}</title>", *parts, "</svg>\n"])


def _heading(race: dict[str, Any]) -> str:
    ours = "bfloat16" if race["quantization"] == "none" else race["quantization"]
    words = [race["model"], f"{ours} against {race['peer_format']}"]
    if race["sampled"]:
        words.append("temperature and top_p")
    if race["isa"] == "avx2":
        words.append("AVX2 only")
    return " · ".join(words)


def _row(y: int, workload: str, ours: float, peer: float, unit: float) -> list[str]:
    length, top = unit * ours / peer, y - _BAR + 2
    after = _BARS_LEFT + max(length, unit) + 8
    return [
        _text(_BARS_LEFT - 8, y, workload, 'text-anchor="end"'),
        f'<rect x="{_BARS_LEFT}" y="{top}" width="{length:.1f}" height="{_BAR}" fill="{_OURS}"/>',
        _mark(_BARS_LEFT + unit, top - (_ROW - _BAR) // 2),
        _text(after, y, f"{ours / peer:.2f}x", f'font-weight="bold" fill="{_OURS}"'),
        _text(after + 58, y, f"{_speed(ours)} against {_speed(peer)} tokens/s"),
    ]


def _speed(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1}f}"


def _mark(x: float, top: int) -> str:
    return f'<rect x="{x - 1:.1f}" y="{top}" width="2" height="{_ROW}" fill="{_PEER}"/>'


def _text(x: float, y: int, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}"{style and " "}{style}>{escape(content)}</text>'


if __name__ == "__main__":
    plot()
