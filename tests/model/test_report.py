from html.parser import HTMLParser
from pathlib import Path

from model.train import train
from pipeline.extract import extract
from tests.inputs import write_file
from tests.model.run_fixtures import dataset_copy, matcher_run  # noqa: F401

# ruff: noqa: F811


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_and_escapes_markup(matcher_run, dataset_copy, cli):
    for path in (dataset_copy / "data/story/subtt").iterdir():
        write_file(path, path.read_text().replace("So ", "So &lt;script&gt;alert(1)&lt;/script&gt; "))
    cache = dataset_copy / "features"
    extract(dataset_copy / "data", cache)
    baseline = train(cache, model="longest", out="<b>rule")
    cli("report", matcher_run, baseline.run, "--cache", cache, "--out", "page.html")

    page = ParsedPage(Path("page.html").read_text())
    assert "script" not in page.tags
    assert all(url.startswith(("#", "data:")) for url in page.urls)
    assert "<script>alert(1)</script>" in page.text
    assert "<b>rule" in page.text
    assert f"{baseline.accuracy:.1f}" in page.text
    assert "Who (35)" in page.text
