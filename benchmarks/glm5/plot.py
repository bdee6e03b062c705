"""The speed-ups as bars, in SVG."""

from collections.abc import Sequence

from glm5.measure import Outcome

LEFT, WIDTH, ROW = 290, 460, 24


def plot(outcomes: Sequence[Outcome], device: str) -> str:
    aimed = [outcome for outcome in outcomes if outcome.target]
    unit, height = WIDTH / max(max(own.speed_up, own.target) for own in aimed), ROW * (len(aimed) + 2)
    shapes = [f'<text x="10" y="20">Speed-up over the best peer on one {device}. A black mark is the target.</text>']
    for index, own in enumerate(aimed):
        top, end, colour = ROW * index + 36, own.speed_up * unit, "#5b9bd5" if own.speed_up >= own.target else "#e8a04c"
        shapes += [
            f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{own.name}, {own.tokens // 1024}k</text>',
            f'<rect x="{LEFT}" y="{top}" width="{end:.0f}" height="17" fill="{colour}"/>',
            f'<rect x="{LEFT + own.target * unit:.0f}" y="{top - 2}" width="2" height="21"/>',
            f'<text x="{LEFT + max(end, own.target * unit) + 8:.0f}" y="{top + 13}">{own.speed_up:.2f}x</text>',
        ]
    size = f'width="{LEFT + WIDTH + 70}" height="{height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
