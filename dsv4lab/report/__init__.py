"""What is made of stored runs: the site, articles, comparisons, bundles and widgets.

A run becomes a page in three steps:

    summary.py     what the report says of the run, and of each stage (stages.py)
    exhibits.py    each stage's tables and figures
    pages.py       both, through templates/, as HTML in English and Chinese

site.py does that for every run. views.py has the types that pass between the steps. The report
knows no experiment: each says how it is shown in its own reporting.py (see presentation.py).
"""
