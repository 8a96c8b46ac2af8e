"""For each device, how close the selected configs come to the best rates that were measured on it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from matplotlib.axes import Axes

from warptune.reporting.facts import ReportData, by_device
from warptune.reporting.markup import Html, left_out, legible, note, row, table, tag
from warptune.reporting.plotting import INK, MARKS, OTHER, Symbol, brief, chart, log_axis, new_axes, plot_marks, svg
from warptune.storage.queries.standings import (
    LARGE_BYTES,
    Peak,
    Peaks,
    PeakSource,
    Standing,
    dtype_of,
    may_fit_in_cache,
)
from warptune.tasks.core.formatting import count, number
from warptune.tasks.core.values import grouped

_MOST_DEVICES = 6
_MOST_PEAKS = 12
_LARGE = f"{LARGE_BYTES >> 20} MiB"
_EVIDENCE = {
    PeakSource.SUITE: "The best of the memory suite's largest cases.",
    PeakSource.UNCACHED: "Probably too low: the memory suite has no large case here, so this is the best other case "
    f"that moves {_LARGE} or more, or ran with cold caches.",
    PeakSource.CACHED: f"Not the memory's own: every case here moves under {_LARGE}, and may have run from cache.",
}
_Legend = list[tuple[Symbol, str]]


def rooflines(facts: ReportData) -> Iterator[Html]:
    working = by_device(one for one in facts.standings if one.gflops or one.gbytes_per_s)
    if not working:
        yield note("No selected config has a known amount of work. Give the operation a ", tag("code", "work"),
                   " function and tune it again; other tools' files have none.")  # fmt: skip
        return
    yield note(
        "Each roof is the best rate that this perf-db holds for the device, whatever the filters, and never a data "
        "sheet's figure. For better ones, tune into it the suite ",
        tag("code", "memory"),
        " and a large ",
        tag("code", "gemm"),
        " of each dtype.",
    )
    devices = sorted(working, key=lambda device: -len(working[device]))[:_MOST_DEVICES]
    yield left_out(len(devices), len(working), "device", advice="Choose others with --device.")
    for place, device in enumerate(devices):
        standings, peaks = working[device], facts.peaks[device]
        charts = _roofline(standings, peaks, f"roofline-{place}"), _bandwidths(standings, peaks, f"bandwidth-{place}")
        heading, pair = tag("h3", legible(device, 120)), tag("div.pair", *charts)
        yield tag("article", heading, pair, _above_the_roof(standings, peaks), *_sources(facts, peaks))


def _roofline(standings: Sequence[Standing], peaks: Peaks, name: str) -> Html:
    points = [(one, one.intensity, one.gflops) for one in standings if one.intensity and one.gflops]
    if not points or not peaks.bandwidth:
        return Html()
    marks, legend = _marks([dtype_of(one) or "no dtype" for one, _, _ in points])
    bandwidth = peaks.bandwidth.rate
    roofs = {mark: peak.rate for dtype, peak in peaks.gflops.items() if (mark := marks.get(dtype or "no dtype"))}
    ridges = [rate / bandwidth for rate in roofs.values()]
    axes = new_axes(220)
    low, high = log_axis(axes.xaxis, [x for _, x, _ in points] + [r * k for r in ridges for k in (0.5, 2)], brief)
    log_axis(axes.yaxis, [y for _, _, y in points] + [rate * k for rate in roofs.values() for k in (0.2, 1.1)], brief)
    axes.plot([low, max(ridges)], [low * bandwidth, max(roofs.values())], color=INK, linestyle=_dashes(peaks))
    for mark, rate in roofs.items():
        axes.plot([rate / bandwidth, high], [rate, rate], color=mark.colour)
    _scatter(axes, points, lambda one: marks.get(dtype_of(one) or "no dtype", OTHER))
    axes.set(xlabel="operational intensity (FLOP/byte)", ylabel="GFLOP/s")
    absent = len(standings) - len(points)
    remark = f"Left out: {count(absent, 'config')} with no FLOPs or no bytes." if absent else ""
    return chart("Roofline", svg(axes, name), legend + _common_keys(points, peaks), note(remark), kind="roofline")


def _bandwidths(standings: Sequence[Standing], peaks: Peaks, name: str) -> Html:
    points = [(one, one.bytes, one.gbytes_per_s) for one in standings if one.gbytes_per_s]
    if not points or not peaks.bandwidth:
        return Html()
    marks, legend = _marks([one.entry.operation for one, _, _ in points])
    axes = new_axes(220)
    log_axis(axes.xaxis, [x for _, x, _ in points], lambda size: f"{brief(size)}B")
    log_axis(axes.yaxis, [peaks.bandwidth.rate, *(y for _, _, y in points)], brief)
    axes.axhline(peaks.bandwidth.rate, color=INK, linestyle=_dashes(peaks))
    _scatter(axes, points, lambda one: marks.get(one.entry.operation, OTHER))
    axes.set(xlabel="bytes that one call moves", ylabel="GB/s")
    legend += _common_keys(points, peaks)
    return chart("Bandwidth by size", svg(axes, name), legend, kind="bandwidth")


def _above_the_roof(standings: Sequence[Standing], peaks: Peaks) -> Html:
    above = sum((one.gbytes_per_s or 0) > peaks.bandwidth.rate for one in standings) if peaks.bandwidth else 0
    return note(f"Above the bandwidth roof: {count(above, 'case')}, helped by caches between calls." if above else "")


def _marks(names: Sequence[str]) -> tuple[dict[str, Symbol], _Legend]:
    """Assigns marks, of which the most common series get one each."""
    distinct = Counter(names)
    marks = dict(zip(sorted(name for name, _ in distinct.most_common(len(MARKS))), MARKS, strict=False))
    rest = [(OTHER, count(len(distinct) - len(marks), "other"))] if len(distinct) > len(marks) else []
    return marks, [*((mark, name) for name, mark in marks.items()), *rest]


def _scatter(
    axes: Axes, points: Sequence[tuple[Standing, float, float]], mark_of: Callable[[Standing], Symbol]
) -> None:
    groups = grouped(points, lambda point: mark_of(point[0])._replace(hollow=may_fit_in_cache(point[0])))
    for mark, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        plot_marks(axes, [x for _, x, _ in group], [y for _, _, y in group], mark, len(points))


def _common_keys(points: Sequence[tuple[Standing, float, float]], peaks: Peaks) -> _Legend:
    is_sure = peaks.evidence == PeakSource.SUITE
    rate = number(peaks.bandwidth.rate if peaks.bandwidth else None)
    keys = [(Symbol(INK, "_", not is_sure), f"{rate} GB/s" + ("" if is_sure else ", uncertain"))]
    if any(may_fit_in_cache(one) for one, _, _ in points):
        keys.append((Symbol(INK, "o", True), "hollow: may run from cache"))
    return keys


def _dashes(peaks: Peaks) -> str:
    return "solid" if peaks.evidence == PeakSource.SUITE else "dashed"


def _sources(facts: ReportData, peaks: Peaks) -> Sequence[Html]:
    headers = ["Peak", ">Measured", "Where it comes from"]

    def line(name: str, unit: str, peak: Peak, remark: str) -> Html:
        entry = peak.source.entry
        case = legible(facts.describe(entry.operation, entry.device, entry.geometry), 200)
        source = tag("span", f"{case}, by {legible(entry.solver, 60)}. ", tag("span.note", remark))
        return row(headers, name, f"{number(peak.rate)} {unit}", source)

    rows = [line("Bandwidth", "GB/s", peaks.bandwidth, _EVIDENCE[peaks.evidence])] if peaks.bandwidth else []
    for dtype, peak in list(peaks.gflops.items())[:_MOST_PEAKS]:
        roof = peaks.bandwidth.rate * (peak.source.intensity or 0) if peaks.bandwidth else 0
        is_held_back = 0 < roof < 2 * peak.rate
        remark = "Probably too low: this case is limited by memory, not arithmetic." if is_held_back else ""
        rows.append(line(dtype or "no dtype", "GFLOP/s", peak, remark))
    return table(headers, rows), left_out(min(_MOST_PEAKS, len(peaks.gflops)), len(peaks.gflops), "dtype")
