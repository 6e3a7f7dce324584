"""`rewardtrain report`, on a real server's record and in a real browser."""

import json

import numpy as np
import pytest

from tests.support.browser import chromium
from tests.support.servers import serving

HOSTILE = '</div><script>document.title="x"</script><img src="http://127.0.0.1:9/x" onerror="document.title=1">{{7*7}}'


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """Ten steps in which completions grow. At last one is long and wrong."""
    folder, scores = tmp_path_factory.mktemp("record"), []
    rewards = {
        "<b>right</b>": {"type": "exact", "pattern": r"^\d", "workers": 1},
        "short": {"type": "length", "limit": 1, "slope": 0.01},
        "total": {"type": "sum", "weights": {"<b>right</b>": 1, "short": -1}, "default": True},
    }
    with serving(rewards, record=folder) as server:
        for step in range(10):
            completions = [f"{4 + n % 2}{'长' * (10 * step + n)}" for n in range(10)]
            if step == 9:
                completions[-1] = f"5 {HOSTILE}{'!' * 200}"
            given = server.scores(prompt=f"{step} {HOSTILE}", completions=completions, reference=4)
            scores.append([(score, len(text)) for score, text in zip(given, completions, strict=True)])
        server.scores(model="short", prompt=[{"role": "user", "content": "?"}], completion={"steps": ["a", "b"]})
    return folder, np.array(scores)


def test_the_page_shows_the_drift_and_keeps_text_as_text(record, run, tmp_path):
    folder, scores = record
    run("report", folder, "--output", tmp_path / "report.html")
    with chromium() as browser:
        page, fetched = browser.new_page(), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        alone, total = page.locator("section").all()
        table = [row.locator("th, td").all_text_contents() for row in total.locator("tbody tr").all()]
        within = (scores - scores.mean(axis=1, keepdims=True)).reshape(-1, 2)
        expected = [scores[0, :, 0].mean(), scores[-1, :, 0].mean(), np.corrcoef(within.T)[0, 1]]
        assert list(map(float, table[0][1:])) == pytest.approx(expected, abs=0.006)
        assert [row[0] for row in table[1:4]] == ["Part: <b>right</b>", "Part: short", "Length"] and table[2][3] == "-1"
        top = total.locator(".top .completion").all_text_contents()
        assert top[:2] == [f"5 {HOSTILE}{'!' * 200}", "4" + "长" * 98] and len(top) == 10
        disagreeing = total.locator(".disagreements .completion").all_text_contents()
        assert (disagreeing[0], disagreeing[3]) == ("4" + "长" * 98, "5长")
        assert alone.locator(".completion").all_text_contents() == ["a\n\nb"]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 8
        assert page.title() == "Reward report" and not page.locator("script, th b, h3 b").count()
        assert not [url for url in fetched if url.startswith("http")]


def test_a_line_that_is_no_rollout_is_counted_and_named(record, run, tmp_path):
    [file] = record[0].iterdir()
    first, second, *_ = file.read_text().splitlines()
    lines = [first, "", json.dumps(json.loads(second) | {"score": "high"}), second, "[1]", second[:50]]
    (tmp_path / "cut.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    run("report", tmp_path, "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "3 lines are no rollouts" in page and "cut.jsonl line 3" in page and "2 rollouts, from" in page
    (tmp_path / "cut.jsonl").write_text('{"prompt": "?"}')
    with pytest.raises(SystemExit, match=r"has no rollouts .* cut\.jsonl line 1"):
        run("report", tmp_path, "--output", tmp_path / "report.html")
    with pytest.raises(SystemExit, match="no name for it"):
        run("report", record[0], "--output", file)
