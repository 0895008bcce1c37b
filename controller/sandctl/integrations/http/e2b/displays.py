"""Runs in a sandbox's IPython as it starts, and adds the forms of a result that E2B has: JSON, tables and charts.

It imports only what the cell has imported already.
"""

from __future__ import annotations

import json
import re
import sys
from contextlib import suppress
from typing import Any

# These forms come unasked, so a large one is left out, or it could use up the cell's output.
_MOST_VALUES, _LONGEST = 100_000, 2 * 1024 * 1024


def _is(thing: object, module: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def _as_json(thing: Any) -> Any:
    return thing if isinstance(thing, (dict, list)) and len(thing) <= _MOST_VALUES else None


def _as_table(thing: Any) -> Any:
    if not (_is(thing, "pandas", "DataFrame") and thing.size <= _MOST_VALUES):
        return None
    return {
        str(name): json.loads(column.to_json(orient="values", date_format="iso"))
        for name, column in thing.items()
    }


def _scale(axis: Any) -> str:
    kind = type(axis.get_major_formatter()).__name__
    return "datetime" if "Date" in kind else "categorical" if "Category" in kind else str(axis.get_scale())


def _place(axis: Any, number: float) -> float | str:
    if _scale(axis) == "datetime":
        return str(sys.modules["matplotlib.dates"].num2date(number).isoformat())
    return float(number)


def _label(artist: Any, otherwise: str) -> str:
    """matplotlib's own labels begin with an underscore."""
    label = artist.get_label() or "_"
    return otherwise if label.startswith("_") else label


def _tick_near(axis: Any, place: float) -> str:
    ticks = zip(axis.get_ticklocs(), axis.get_ticklabels())  # noqa: B905
    return str(min(((abs(at - place), label.get_text()) for at, label in ticks), default=(0, ""))[1])


def _points(axes: Any, kind: str, series: list[tuple[Any, Any]]) -> dict[str, Any]:
    if sum(len(points) for _, points in series) > _MOST_VALUES:
        raise ValueError("it has too many points")
    chart: dict[str, Any] = {"type": kind, "elements": []}
    for number, (artist, points) in enumerate(series):
        placed = [(_place(axes.xaxis, x), _place(axes.yaxis, y)) for x, y in points if x == x and y == y]
        label = _label(artist, f"{'Line' if kind == 'line' else 'Group'} {number}")
        chart["elements"].append({"label": label, "points": placed})
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart[f"{name}_scale"] = _scale(axis)
        chart[f"{name}_ticks"] = [_place(axis, at) for at in axis.get_ticklocs()]
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_ticklabels()]
    return chart


def _bars(axes: Any, groups: list[Any]) -> list[dict[str, Any]]:
    bars = []
    for number, group in enumerate(groups):
        axis, side = (axes.yaxis, 1) if group.orientation == "horizontal" else (axes.xaxis, 0)
        for bar, value in zip(group, group.datavalues):  # noqa: B905
            label = _tick_near(axis, bar.get_center()[side])
            bars.append({"label": label, "group": _label(group, f"Group {number}"), "value": float(value)})
    return bars


def _boxes(axes: Any) -> list[dict[str, Any]]:
    """Each box is drawn as two whiskers, two caps and a median, and then its outliers."""
    strokes = [
        one.get_xydata() for one in axes.lines if one.get_linestyle() == "-" and len(one.get_xydata()) == 2
    ]
    dots = [one.get_xydata() for one in axes.lines if one.get_linestyle() == "None"]
    boxes = []
    for low, high, _, _, median in zip(*[iter(strokes)] * 5):  # noqa: B905
        along = int(median[0][1] == median[1][1])
        at = low[0][1 - along]
        boxes.append(
            {
                "label": _tick_near(axes.xaxis if along else axes.yaxis, at),
                "min": low[1][along],
                "first_quartile": low[0][along],
                "median": median[0][along],
                "third_quartile": high[0][along],
                "max": high[1][along],
                "outliers": [dot[along] for some in dots for dot in some if dot[1 - along] == at],
            }
        )
    return boxes


def _content(axes: Any) -> dict[str, Any]:
    if wedges := [one for one in axes.patches if _is(one, "matplotlib.patches", "Wedge")]:
        slices = [
            {"label": _label(one, ""), "angle": one.theta2 - one.theta1, "radius": one.r} for one in wedges
        ]
        return {"type": "pie", "elements": slices}
    if groups := [one for one in axes.containers if _is(one, "matplotlib.container", "BarContainer")]:
        return {"type": "bar", "elements": _bars(axes, groups)}
    if (
        not axes.containers
        and any(one.get_label() == "_nolegend_" for one in axes.lines)
        and (boxes := _boxes(axes))
    ):
        return {"type": "box_and_whisker", "elements": boxes}
    if lines := [one for one in axes.lines if one.get_transform() is axes.transData]:
        return _points(axes, "line", [(one, one.get_xydata()) for one in lines])
    if clouds := [one for one in axes.collections if _is(one, "matplotlib.collections", "PathCollection")]:
        return _points(axes, "scatter", [(one, one.get_offsets()) for one in clouds])
    return {"type": "unknown", "elements": []}


def _chart_of(axes: Any) -> dict[str, Any]:
    chart = {"title": axes.get_title() or None, **_content(axes)}
    for name, label in (("x", axes.get_xlabel()), ("y", axes.get_ylabel())):
        unit = re.search(r"[(\[]([^()\[\]]+)[)\]]\s*$", label)
        chart.update({f"{name}_label": label or None, f"{name}_unit": unit and unit[1]})
    return chart


def _as_chart(thing: Any) -> Any:
    if not (_is(thing, "matplotlib.figure", "Figure") and thing.axes):
        return None
    charts = [_chart_of(axes) for axes in thing.axes if axes.get_label() != "<colorbar>"]
    if len(charts) == 1:
        return charts[0]
    return {"type": "superchart", "title": thing.get_suptitle() or None, "elements": charts}


def _install() -> None:
    shown = sys.modules["IPython"].get_ipython().display_formatter
    base: Any = sys.modules["IPython.core.formatters"].BaseFormatter

    class Form(base):  # type: ignore[misc]
        def __call__(self, thing: object) -> Any:
            with suppress(Exception):  # the result's other forms matter more
                text = json.dumps(self.convert(thing), allow_nan=False)
                return json.loads(text) if len(text) <= _LONGEST else None

    for name, convert in (("json", _as_json), ("data", _as_table), ("chart", _as_chart)):
        form = shown.formatters[f"e2b/{name}"] = Form(parent=shown)
        form.convert = convert


if __name__ == "__main__":
    _install()
