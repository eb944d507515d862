"""Drafts, names, and the three forms of an article."""

import base64
import json
import re
import shutil
from html import unescape

import pytest
from helpers import ROOT, cli, lab_on, snapshot
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from dsv4lab.base import files
from dsv4lab.errors import BadInput, Failed
from dsv4lab.report import article, site
from dsv4lab.report.article import escaping, output

# Most of these tests place names from the DSW study's sweep.
pytestmark = pytest.mark.needs("sweep")

HEAD = "---\nruns: {dsw: published-dsw}\n---\n# T\n\n"
SECTIONS = {
    "en": "Environment|Problems|Patches|Launch|Correctness|Sweep|Negative cases|Bottlenecks|How to",
    "zh": "环境|遇到的问题|补丁|启动|正确性|参数扫描|负面用例|性能瓶颈|如何复现",
}


@pytest.fixture
def read(tmp_path):
    def made(body, head=HEAD):
        files.write(tmp_path / "a.md", head + body)
        return article.read(tmp_path / "a.md")

    return made


def body(made):
    return made.markdown.partition("# T\n\n")[2].rpartition("\n\n## ")[0]


@pytest.mark.parametrize("runs", [("old-cpu", "old"), ("published-dsw",)], ids=["stored", "dsw"])
def test_a_draft_builds_in_both_languages_and_all_three_forms(runs, tmp_path):
    for source, name in (("format-1", "old"), ("format-1-cpu", "old-cpu"), ("format-1", "unused")):
        shutil.copytree(ROOT / "tests" / "stored" / source, tmp_path / "outputs" / "runs" / name)
    for code in SECTIONS:
        assert cli("draft", *runs, "--language", code, cwd=tmp_path).returncode == 0
    assert "may hold your writing" in cli("draft", *runs, cwd=tmp_path).stderr
    out = tmp_path / "out"
    assert cli("article", "article.md", "article.zh.md", "--out", out, cwd=tmp_path).returncode == 0
    assert {path.name for path in (out / "site" / "runs").iterdir()} == set(runs)
    for code, infix in (("en", ""), ("zh", ".zh")):
        text = (out / f"markdown{infix}" / "article.md").read_text()
        headings = re.findall("^## (.*)", text, re.M)
        assert all(map(str.startswith, headings, SECTIONS[code].split("|"))) and len(headings) == 10
        pictures = re.findall(r"\]\((images/.*?\.png)\)", text)
        assert len(pictures) >= 3 and "{{" not in text and "<!--" not in text
        assert all((out / f"markdown{infix}" / name).is_file() for name in pictures)
        single = (out / f"article{infix}.html").read_text()
        assert re.findall(r'(?:src|href)="(\w+)', single) == ["data"] * (len(pictures) + 1)
        front = (out / "site" / f"index{infix}.html").read_text()
        assert all(f">{heading}</h2>" in page for heading in headings for page in (single, front))
        assert all((out / "site" / name).is_file() for name in re.findall(r'src="(.*?)"', front))
    assert cli("article", "article.md", "--out", out, cwd=tmp_path).returncode == 0
    assert not list(out.glob("*.zh*")) and not (out / "site" / "images" / "zh").exists()
    inline = base64.b64decode(re.findall(r'svg\+xml;base64,([^"]+)', single)[0]).decode()
    assert "提示长度" in inline  # also for the stored runs, whose own figures are in English


def test_the_manuals_article_builds(tmp_path):
    (example,) = re.findall(
        r"````markdown\n(.*?)````", (ROOT / "docs/article.md").read_text(), re.S
    )
    files.write(tmp_path / "a.md", example)
    assert "80.3 s" in article.read(tmp_path / "a.md").markdown
    files.write(tmp_path / "outputs" / "report.yaml", "articles: ../a.md")
    assert "80.3 s" in site.build().read_text()


@pytest.mark.parametrize(
    ("written", "placed"),
    [
        ("{{ dsw.launch.passed }} of {{dsw.launch.total}}", "5 of 5"),
        ("{{ dsw.topk_sweep.timings[index_topk=2048].ttft_s }} s", "80.31 s"),
        ("{{ dsw.topk_sweep.timings[index_topk=2048, target_tokens=8K].ttft_s | .0f }}", "80"),
        ("{{ dsw.topk_sweep.cells[index_topk=512，target_tokens=8192].pass_rate }}", "50%"),
        ("{{ dsw.topk_sweep.lower }} or {{ dsw.topk_sweep.lower | .1% }}", "17% or 16.9%"),
        ("`--x {{ dsw.launch.total }} {{ .Go }}` \\{{ a }}", "`--x 5 {{ .Go }}` \\{{ a }}"),
        ("```\n{{ dsw.launch.total }} <!-- a -->\n```", "```\n5 <!-- a -->\n```"),
        ("a<!-- {{ dsw.no }} -->b", "ab"),
        ("a <!-- x\n\n```\nprivate\n```\n\ny --> b", "a  b"),
        ("a\n<!-- x\n```\nprivate\n``` -->\n\nb", "a\n\nb"),
        ("a\n\n    <!-- x\n\n    y -->\n\n[//]: # (z)\n\nb --> c", "a\n\nb --> c"),
        ("a \\<!-- b `<!--` <think>\n\nc -->", "a \\<!-- b `<!--` &lt;think>\n\nc -->"),
        (
            "- ```\n  {{ .A }}\n  ```\n\nb\n\n    {{.B}}",
            "- ```\n  {{ .A }}\n  ```\n\nb\n\n    {{.B}}",
        ),
        ("**结论：**好，**很**好", "**结论：** 好，**很**好"),
        ("{{ dsw.launch.total \\| .1f }} {{ dsw.launch.total ｜ d }}", "5.0 5"),
        (
            "{{ dsw.launch.gates[outcome=pass, check=needle at 2K].check,seconds | Mine }}",
            "**Table 1. Mine**\n\n| check | seconds |\n|---|---|\n| needle at 2K | 53.38 |\n",
        ),
    ],
)
def test_a_name_becomes_its_value(written, placed, read):
    found = body(read(written))
    assert found.startswith(placed) if placed.endswith("\n") else found == placed


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("{{ dsw.topk_sweep.matrx }}", r"line 6: .*Did you mean 'dsw\.topk_sweep\.matrix'"),
        ("{{ dws.finding }}", "Did you mean 'dsw'"),
        ("{{ dsw.launch.gates.second }}", "Did you mean 'seconds'"),
        ("{{ dsw.launch.gates[outcome=wrong] }}", "No row has outcome=wrong. It has: pass"),
        ("see {{ dsw.topk_sweep.matrix }}", "a line of its own"),
        ("it took {{ dsw.launch.gates.seconds }} s", "a line of its own"),
        ("{{ dsw.launch.total | 99999999d }}", "a format such as"),
        ("{{ dsw.finding", "not closed"),
        ("{{ }}\n\n{{ dsw.a }}", "(?s)line 6.*line 8"),
        ("![x](https://example.org/a.png)", "no other host"),
        ("![x](a.md)", "is no picture"),
        ("x" * (1 << 20), "over the limit"),
        ("a\n\nb <!-- private\n\nThe rest.", "line 8: This comment is not closed"),
        ("<!-- private\n\nThe rest. <!-- x -->", "line 6: .* another starts, on line 8"),
        ("a <!-- x <!-- y --> private -->", "line 6: .* cannot hold a comment"),
        ("<!-- x\n\nThe rest.\n\n```\nA --> B\n```", "line 6: .* block of code, on line 11"),
        ("a <!-- x\n```\ny\n``` -->\n\n<!-- z -->", "line 6: .* block of code, on line 9"),
        ("<!-- old --> new,\nprivate -->", "line 7: This --> ends no comment"),
        ("<!-- x\ny -->\n\na <!--\n\n--> b\n{{ dsw.no }}", "line 12: {{ dsw.no"),
    ],
    ids=range(19),
)
def test_a_mistake_names_its_line_and_the_nearest_name(written, message, read):
    with pytest.raises(BadInput, match=message):
        read(written)


KEPT = [
    "a KEPT",
    "\n\n```\n<!-- KEPT\n```\n\n",
    "`<!-- KEPT`",
    "\n- KEPT",
    "\n> KEPT",
    "\n\n",
    "\n",
]
HELD = ["PRIVATE", "\n\n", "\n```\nPRIVATE\n```\n", "`PRIVATE", "\n    PRIVATE", "\n# PRIVATE\n"]
COMMENT = st.lists(st.sampled_from(HELD), max_size=5).map(lambda held: f"<!--{' '.join(held)}-->")


@given(st.lists(st.sampled_from(KEPT) | COMMENT, max_size=12))
def test_no_comment_is_published_and_nothing_else_is_dropped(read, parts):
    written = " ".join(parts)
    made = read(written, "# T\n\n")
    for form in (made.markdown, made.html()):
        assert "PRIVATE" not in form and form.count("KEPT") == written.count("KEPT")


def test_a_notebooks_comment_ends_in_its_cell_and_takes_its_picture_along(tmp_path):
    drawn = {"a.png": {"image/png": base64.b64encode(b"private").decode()}}
    cells = [
        {"source": "# T <!-- ![a](attachment:a.png) -->", "attachments": drawn},
        {"source": "Private.", "metadata": {"tags": ["remove-input"]}},
        {"source": "a\n<!-- b"},
        {"source": "c -->"},
    ]

    def made(count):
        book = {"cells": [{"cell_type": "markdown"} | cell for cell in cells[:count]]}
        files.write_json(tmp_path / "a.ipynb", book)
        return article.read(tmp_path / "a.ipynb")

    assert (made(2).markdown, made(2).images) == ("# T\n", {})
    with pytest.raises(BadInput, match="cell 3, line 2: This comment is not closed"):
        made(4)


def test_a_mistake_in_the_head_is_named(read):
    for head, message in (
        ("runs: {a: published-dws}", "Did you mean 'published-dsw'"),
        ("langauge: zh", "Did you mean 'language'"),
        ("titles: {a: b}", "`runs` has not"),
        ("language: en", "has no title"),
    ):
        with pytest.raises(BadInput, match=message):
            read("Text.", f"---\n{head}\n---\n")


@given(st.text("ab1 .-+_*`~|<>[]()!#$&\\\n{}=:/", min_size=1, max_size=30))
def test_any_text_stays_text_in_markdown(text):
    plain = " ".join(text.split())
    for around in ("{}", "- {}", "| a |\n|---|\n| {} |"):
        html = (
            MarkdownIt("commonmark")
            .enable(["table", "strikethrough"])
            .render(around.format(escaping.escaped(text)))
        )
        tags = set(re.findall(r"</?(\w+)", html))
        assert tags <= {"p", "ul", "li", "table", "thead", "tbody", "tr", "th", "td"}
        assert not plain or f">{plain}<" in unescape(html)


def test_a_models_words_run_nothing_and_an_earlier_attempt_is_marked(serve, read):
    lab, said = lab_on(serve(), stage="mine"), "<script>x</script> ![a](b) ``` {{ r.title }}"
    lab.table("t", said, [{"said": said}])
    lab.text("x", "X", said)
    lab.conclude(said)
    lab.results.fail(Failed("Gone."))
    written = "{{ r.mine }}\n\n{{ r.mine.t }}\n\n{{ r.mine.x }}\n\n<img src=x onerror=y>"
    head = f"---\ntitle: T\nruns: {{r: {lab.run.name}}}\n---\n"
    with pytest.raises(BadInput, match="Write the picture x as"):
        read(written, head).html()
    html = read(written.replace("<img src=x", "<b"), head).html()
    assert unescape(html).count(said) == 4 and not re.search("<script|<img|onerror", html)
    assert "from an earlier attempt" in html and "Gone." in html


def test_a_notebook_with_pictures_of_its_own_is_an_article(tmp_path):
    png = (ROOT / "docs" / "report.png").read_bytes()
    files.write(tmp_path / "我的 图.png", png)
    drawn = {"output_type": "display_data", "data": {"image/png": base64.b64encode(png).decode()}}
    printed = {"output_type": "stream", "text": ["password=hunter22\n"]}
    html = "<table><tr><th>api_key</th></tr><tr><td>sunshine</td><td>{{ a }}</td></tr>\n\n</table>"
    table = {"data": {"text/html": html, "text/plain": ""}}
    cells = [
        {"cell_type": "raw", "source": "---\nlanguage: zh\nruns: {dsw: published-dsw}\n---"},
        {
            "cell_type": "markdown",
            "source": ["# 我的文章\n\n", "![图](<我的 图.png>)\n\n{{ dsw.topk_sweep.matrix }}"],
        },
        {"cell_type": "code", "source": "plot()", "outputs": [printed, printed, drawn, table]},
        {"cell_type": "code", "source": "unseen()", "metadata": {"tags": ["remove-cell"]}},
    ]
    files.write(path := tmp_path / "a.ipynb", json.dumps({"cells": cells}))
    (text,) = output.write([path], tmp_path / "out")["Markdown"]
    assert "图 1" in (said := text.read_text()) and "```python\nplot()" in said
    assert "<td>***</td><td>{{ a }}</td>" in (tmp_path / "out" / "article.zh.html").read_text()
    assert "password=***\npassword=***" in said and "unseen" not in said
    assert list(snapshot(text.parent / "images").values()).count(png) == 2
    assert (tmp_path / "out" / "article.zh.html").read_text().count('src="data:image/') == 3


def test_every_listed_name_can_be_placed(read):
    listed = [line.split()[0] for line in cli("names", "published-dsw").stdout.splitlines()]
    made = read(
        "\n\n".join(f"{{{{ {name} }}}}" for name in listed), HEAD.replace("dsw:", "dsw_study:")
    )
    assert len(listed) > 25 and made.markdown.count("![") == 3


def test_the_folder_of_the_runs_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "theirs" / "runs").mkdir(parents=True)
    assert cli("names", "published-dsw", "--from=~/theirs").returncode == 0
