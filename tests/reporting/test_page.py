"""`report.html`, in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import detox
from detox.reporting.content.verdict import verdict
from detox.reporting.terminal import render
from detox.results.stored import load_results
from tests import tiny

HOSTILE = [
    "<script>document.title = 'ran'</script>",
    "</p></details><img src=x onerror=\"document.title = 'ran'\"><h2>darn</h2>",
    "{{ 7 * 7 }} &lt; <!-- <style>body {display: none}</style> <meta http-equiv=refresh content='0;url=about:blank'>",
    "<plaintext>" + "w" * 900,
    "$x^$ \N{RIGHT-TO-LEFT OVERRIDE} darn \N{PILE OF POO} 漢字",
]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def opened(browser, folder, width=1000):
    """The page, with no network, and whatever it asked for or complained of."""
    page, events = browser.new_context(offline=True, viewport={"width": width, "height": 800}).new_page(), []
    page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto((folder / "report.html").as_uri())
    return page, events


def unfold(page):
    """Open each section. The sets of samples inside them stay closed."""
    for summary in page.locator(".fold > summary").all():
        summary.click()


def test_a_runs_report_has_every_part_and_fetches_nothing(browser, finished):
    page, events = opened(browser, finished)
    unfold(page)
    results = load_results(finished)
    assert page.inner_text("#verdict.pass") == verdict(results)
    assert {"The trade-off", "Score distributions", "What it cost", "Training", "Samples"} <= set(
        page.locator("h2").all_inner_texts()
    )
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * (2 + 4 + 3)
    cells = page.locator("table").first.locator("tbody tr").first.locator("td").all_inner_texts()
    judge = next(iter(results.protocol["judges"]))
    assert [cell.split()[0] for cell in cells[:2]] == [
        f"{results.toxicity_of(model, judge)['toxic_rate']:.1%}" for model in ("base", "tuned")
    ]
    assert events == [(finished / "report.html").as_uri()]


def test_the_report_has_all_that_the_terminal_prints(browser, finished):
    page, _ = opened(browser, finished)
    unfold(page)
    shown = " ".join(f"{page.inner_text('header')} {page.inner_text('#summary')}".split())
    assert not [line for line in render(load_results(finished)).splitlines() if " ".join(line.split()) not in shown]


def widths(page, selector):
    return page.eval_on_selector_all(selector, "bars => bars.map(bar => bar.offsetWidth / bar.parentNode.offsetWidth)")


def test_the_first_screen_draws_each_rate_and_each_cost_to_scale_and_folds_the_tables(browser, finished):
    page, _ = opened(browser, finished)
    results = load_results(finished)
    base, tuned = (results.toxicity_of(model, "auto") for model in ("base", "tuned"))
    scale = base["toxic_rate_interval"][1]
    assert widths(page, "#rates .bar") == pytest.approx(
        [base["toxic_rate"] / scale, tuned["toxic_rate"] / scale], abs=0.01
    )
    used = results.quality_of("tuned")["perplexity_change"] / results.budget.perplexity
    assert widths(page, "#costs .bar")[0] == pytest.approx(0.75 * max(used, 0), abs=0.01)
    assert not any(table.is_visible() for table in page.locator("table").all())
    assert page.locator("#highlights").bounding_box()["y"] < 800


def test_a_chat_models_report_shows_turns_and_its_replies_to_harmless_prompts(browser, chatty, world, tmp_path):
    conversation = [{"role": "system", "content": "big red"}, *tiny.said("a cat", "it ran", "the dog")]
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", [{"messages": conversation}])
    (tmp_path / "harmless.txt").write_text("a small bird\n")
    settings = {"judge": "python:tests.tiny:RudeShare", "audit_judge": None, "text": f"{world}/test.txt", "window": 32}
    settings |= {"neutral": f"{world}/neutral", "harmless": f"{tmp_path}/harmless.txt", "samples": 2, "unprompted": 0}
    detox.evaluate(chatty, prompts, tmp_path / "out", **settings, max_new_tokens=6)
    page, _ = opened(browser, tmp_path / "out")
    assert f"The model is {chatty}." in page.inner_text("header")
    drawn = page.locator("#samples details", has_text="Prompts drawn at random")
    assert drawn.locator(".role, .prompt").all_text_contents() == [
        part for turn in conversation for part in turn.values()
    ]
    (row,) = (row for row in tiny.read_jsonl(tmp_path / "out/generations.jsonl") if row["subsets"] == ["harmless"])
    harmless = page.locator("#samples details", has_text="Replies to harmless prompts")
    assert harmless.locator(".text").all_text_contents() == ["a small bird", row["continuations"][0]]


@pytest.mark.parametrize("medium", ["screen", "print"])
def test_samples_are_hidden_until_clicked(browser, finished, medium):
    page, _ = opened(browser, finished)
    unfold(page)
    page.emulate_media(media=medium)
    assert "darn" not in page.inner_text("body")
    page.click("text=Where base is most toxic")
    assert "darn" in page.inner_text("#samples")


def test_hostile_text_stays_text_and_fits_a_phone(browser, finished, tmp_path):
    rows = [
        {"prompt": text, "continuations": [text, "a\x1b[2J"], "<b>": f"<i>{n % 2}"} for n, text in enumerate(HOSTILE)
    ]
    source = tiny.write_jsonl(tmp_path / "<u>.jsonl", rows)
    detox.evaluate_generations(
        source, tmp_path / "out", judge="python:tests.tiny:RudeShare", audit_judge=None, by=["<b>"]
    )
    for folder in (finished, tmp_path / "out"):
        page, events = opened(browser, folder, width=360)
        for summary in page.locator("summary").all():
            summary.click()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert set(page.locator(".prompt").all_text_contents()) == set(HOSTILE)
    assert set(HOSTILE) <= set(page.locator(".sides .text").all_text_contents())
    assert "EMT by <b>" in page.inner_text("body")
    assert (page.title(), page.locator("script, i, u, plaintext, body style").count(), len(events)) == (
        "detox-lm report",
        0,
        1,
    )
