"""The speed-ups as bars, in SVG."""

from collections.abc import Sequence

from glm5.measure import Outcome

LEFT, WIDTH, ROW = 290, 460, 24


def plot(outcomes: Sequence[Outcome], device: str) -> str:
    shown = [outcome for outcome in outcomes if outcome.peers and not outcome.name.startswith("Gathering")]
    unit = WIDTH / max(outcome.speed_up for outcome in shown)
    shapes = [f'<text x="10" y="20">Speed-up over the best peer on one {device}.</text>']
    for index, outcome in enumerate(shown):
        top, end = ROW * index + 36, outcome.speed_up * unit
        shapes += [
            f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{outcome.name}, {outcome.tokens // 1024}k</text>',
            f'<rect x="{LEFT}" y="{top}" width="{end:.0f}" height="17" fill="#5b9bd5"/>',
            f'<text x="{LEFT + end + 8:.0f}" y="{top + 13}">{outcome.speed_up:.2f}x</text>',
        ]
    size = f'width="{LEFT + WIDTH + 70}" height="{ROW * (len(shown) + 2)}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
