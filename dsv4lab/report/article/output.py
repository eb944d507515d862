"""An article in its three forms: a site's front page, one HTML file, and Markdown with images."""

import shutil
import tempfile
from pathlib import Path

from markupsafe import Markup

from dsv4lab.base import files, folders, publishing
from dsv4lab.base.files import expand
from dsv4lab.errors import BadInput
from dsv4lab.report import article, pages, site
from dsv4lab.report.choice import Choice

MARK = ".dsv4lab-article"


def write(paths: list[Path], out: Path) -> dict[str, list[Path]]:
    """Write each form into `out`, and return where it is. The site has only the articles' runs."""
    out = expand(out).absolute()
    articles = [article.read(expand(path)) for path in paths]
    if len({each.language for each in articles}) < len(articles):
        raise BadInput("A site has one front page in each language, and two of these share theirs.")
    if any(expand(path).resolve().is_relative_to(out.resolve()) for path in paths):
        raise BadInput(f"The article itself lies in {out}. Choose another folder with --out.")
    folders.require_ours(out, MARK, "an article")
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        for each in articles:
            _write_one_file(each, draft)
            _write_markdown(each, draft)
        publishing.require_clean(draft, "The article", Choice.stored().allow)
        files.write(out / MARK, "")
        runs = [run for each in articles for run, _ in each.runs]
        index = site.build(out / "site", runs, [each.as_front_page() for each in articles])
        for language in pages.PAGES:  # what was withdrawn must not stay to be uploaded
            shutil.rmtree(_markdown_path(out, language).parent, ignore_errors=True)
            _one_file_path(out, language).unlink(missing_ok=True)
        folders.copy_into(draft, out)
    return {
        "Site": [index],
        "One file": [_one_file_path(out, each.language) for each in articles],
        "Markdown": [_markdown_path(out, each.language) for each in articles],
    }


def _one_file_path(folder: Path, language: str) -> Path:
    return folder / f"article{pages.INFIX[language]}.html"


def _markdown_path(folder: Path, language: str) -> Path:
    return folder / f"markdown{pages.INFIX[language]}" / "article.md"


def _write_one_file(text: article.Article, folder: Path) -> None:
    page = pages.render(text.language, "article.html", article=text, prose=Markup(text.html()))
    files.write(_one_file_path(folder, text.language), page)


def _write_markdown(text: article.Article, folder: Path) -> None:
    """Write the Markdown, and beside it the pictures that it names."""
    path = _markdown_path(folder, text.language)
    files.write(path, text.markdown)
    for name, content in text.images.items():
        if f"images/{name}" in text.markdown:
            files.write(path.parent / "images" / name, content)
