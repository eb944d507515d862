"""An article in its three forms: a site's front page, one HTML file, and Markdown with images."""

import shutil
import tempfile
from pathlib import Path

from markupsafe import Markup

from dsv4lab.base import files, privacy
from dsv4lab.base.files import expand
from dsv4lab.errors import BadInput
from dsv4lab.report import article, pages, site
from dsv4lab.report.choice import Choice

MARK = ".dsv4lab-article"


def write(paths: list[Path], out: Path) -> dict[str, list[Path]]:
    """Write each form into `out`, and return where it is. The site has only the articles' runs."""
    out, articles = expand(out).absolute(), [article.read(expand(path)) for path in paths]
    if len({each.language for each in articles}) < len(articles):
        raise BadInput("A site has one front page in each language, and two of these share theirs.")
    if any(expand(path).resolve().is_relative_to(out.resolve()) for path in paths):
        raise BadInput(f"The article itself lies in {out}. Choose another folder with --out.")
    files.require_ours(out, MARK, "an article")
    singles = [Path(f"article{pages.INFIX[each.language]}.html") for each in articles]
    texts = [Path(f"markdown{pages.INFIX[each.language]}", "article.md") for each in articles]
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        for each, single, text in zip(articles, singles, texts, strict=True):
            prose = Markup(each.html())
            page = pages.render(each.language, "article.html", article=each, prose=prose)
            files.write(draft / single, page)
            files.write(draft / text, each.markdown)
            for name, content in each.images.items():
                if f"images/{name}" in each.markdown:
                    files.write(draft / text.parent / "images" / name, content)
        privacy.require_clean(draft, "The article", Choice.stored().allow)
        files.write(out / MARK, "")
        index = site.build(out / "site", [run for a in articles for run, _ in a.titles], articles)
        for infix in pages.INFIX.values():  # what was withdrawn must not stay to be uploaded
            shutil.rmtree(out / f"markdown{infix}", ignore_errors=True)
            (out / f"article{infix}.html").unlink(missing_ok=True)
        files.copy_into(draft, out)
    found = {"Site": [index], "One file": singles, "Markdown": texts}
    return {form: [out / path for path in written] for form, written in found.items()}
