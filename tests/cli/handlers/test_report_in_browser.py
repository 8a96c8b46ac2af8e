"""The page as a real browser shows it."""

import io
import json
import shutil

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from support.perfdb_records import contestant, final, operation, start, trial, write_run
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import Section
from warptune.tasks.core.values import as_key

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SOLVER = r"_$\frac$ 核 id=\"a\" <b>"
MARKUP = "</script></svg></pre>\"'><img src=x.png onerror=alert(1)><script>alert(2)</script>&amp;"
HOSTILE = f"{MARKUP}\x00\x1b\u202e"
CHARTS = {  # and a colour that only its data has
    "speedup": (0, 114, 178),
    "winners": (230, 159, 0),
    "progress": (0, 114, 178),
    "parameters": (230, 159, 0),
    "roofline": (0, 114, 178),
    "bandwidth": (0, 114, 178),
    "timeline": (230, 159, 0),
    "causes": (86, 180, 233),
    "solvers": (86, 180, 233),
}


def write_hostile_db(path):
    """Every text that a user can choose is markup, mathematics or both."""
    where, solvers = {"operation": HOSTILE, "device": HOSTILE}, (SOLVER, "library")
    fields = {"$n$": Field(int), "dtype": Field(str)}
    record = operation(
        name=HOSTILE, device=HOSTILE, fields=fields, solvers=solvers, builds=dict.fromkeys(solvers, "b1")
    )
    records = [start(record)]
    for n in range(1, 5):
        where["geometry"] = as_key({"$n$": n, "dtype": HOSTILE if n % 2 else "$x^$"})
        ours = [contestant(tile, 10.0 * tile * n, solver=SOLVER, config=as_key({HOSTILE: tile})) for tile in (1, 3)]
        rivals = [*ours, contestant(0, 35.0, solver="library")]
        tried = [(as_key({HOSTILE: tile, "$y$": y}), 10.0 * tile) for tile in (1, 3) for y in (HOSTILE, "$z^$", None)]
        records += [
            *(trial(solver=SOLVER, config=config, time_us=time_us, **where) for config, time_us in tried),
            final(*rivals, winner=0 if n < 4 else 2, default=1, flops=1e9 * n * n, bytes=1e9 * n, **where),
            trial(solver=SOLVER, status="compile_error", detail=f"error: {HOSTILE}\n{'x' * 5000}", **where),
            trial(solver=SOLVER, status=HOSTILE, **where),
            Section(rank=n, name="final" if n > 1 else HOSTILE, start_s=1.0 * n, seconds=2.0, host=HOSTILE),
        ]
    write_run(path, *records)


@pytest.mark.skipif(BROWSER is None, reason="there is no Chromium on PATH")
@pytest.mark.slow
def test_every_chart_is_drawn_nothing_is_requested_and_users_text_is_inert(warptune, tmp_path):
    write_hostile_db(tmp_path / "<db>")
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nsvg.image_inline: False\n")
    done = warptune("report", "<db>", "-o", "out/report.html", "--json", env={"MPLBACKEND": "not installed"})
    file, requests, complaints = tmp_path / "out/report.html", [], []
    assert json.loads(done.stdout) == {
        "path": "out/report.html",
        "geometries": 4,
        "over_default": pytest.approx((3**3 * 120 / 35) ** (1 / 4)),
        "over_library": pytest.approx((35**3 / (10 * 20 * 30)) ** (1 / 4)),
        "trials": 32,
        "failed": 8,
    }
    assert list(file.parent.iterdir()) == [file]
    assert "Warning" not in done.stderr

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=QUIET)
        page = browser.new_page(offline=True)
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: complaints.append(what))
        page.goto(file.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")

        assert page.locator("script, img, iframe, [onerror], :is(td, h3, h4, dt, summary, pre) b").count() == 0
        assert page.title() == "<db>: warptune report"
        assert page.locator("pre").first.inner_text().startswith(rf"error: {MARKUP}\x00\x1b\u202e")
        drawn = page.locator("svg text").all_text_contents()
        assert {"$n$", "$x^$", "$n$=2,dtype=$x^$"} <= set(drawn) and any(SOLVER[:19] in text for text in drawn)
        for width in (1280, 375):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
            shot = Image.open(io.BytesIO(page.screenshot(full_page=True))).convert("RGB")
            for kind, colour in CHARTS.items():
                plot = page.locator(f"[data-chart={kind}] svg:visible").first
                box = plot.bounding_box()
                part = shot.crop((box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]))
                assert colour in {found for _, found in part.getcolors(1 << 24)}, (kind, width)
                assert plot.locator("text").first.bounding_box()["height"] >= 10, (kind, width)

    assert ([url for url in requests if not url.startswith("data:")], complaints) == ([file.as_uri()], [])
