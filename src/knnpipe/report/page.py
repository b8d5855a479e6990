"""Render the HTML pages from their Jinja templates."""

import html
import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from knnpipe.datasets.column_types import COLUMN_TYPES
from knnpipe.errors import format_count, shorten_text
from knnpipe.inference.explanations import Explanation
from knnpipe.models import KNN, NEIGHBOR_MODELS
from knnpipe.neighbors.metrics import get_metric
from knnpipe.report.conclusion import ComparisonRow, compare_models
from knnpipe.report.explanations import RowExplanation, format_explanations
from knnpipe.report.methods import build_methods_section, define_terms
from knnpipe.report.plots import FIGURES
from knnpipe.report.references import list_references
from knnpipe.report.summary import ColumnSummary, Summary
from knnpipe.report.wording import format_model_label
from knnpipe.scoring.scores import PER_CLASS_SCORES, SCORES
from knnpipe.utils.formatting import format_number, format_percent, format_score
from knnpipe.utils.tables import to_csv_bytes

MAX_TABLE_ROWS = 40
_MAX_OPEN_TABLE_ROWS = 20  # A longer table starts collapsed.
_POSITIONED_FIGURES = ("error_by_k", "splits")  # The template positions these by name, not by `Plot.section`.
_PIXELS_PER_POINT = 4 / 3


@cache
def load_template(name: str) -> Template:
    """Return a template of this package. It escapes every value, and fails on an undefined name."""
    environment = Environment(loader=PackageLoader("knnpipe.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters.update(
        score=format_score,
        percent=format_percent,
        number=format_number,
        shorten=lambda text, max_length=60: shorten_text(str(text), max_length),
        count=lambda count, noun="": format_count(count, noun) if noun else f"{count:,}",
        column_value=_format_column_value,
        axis_limits=_compute_axis_limits,
    )
    return environment.get_template(name)


def _format_column_value(value: float, column: ColumnSummary) -> str:
    """Format a value of ``column``. A column that may contain years has no thousands separator."""
    text = COLUMN_TYPES[column.type_name].format(value)
    may_be_year = all(1000 <= (number or 0) < 10_000 for number in (value, column.minimum, column.maximum))
    return text.replace(",", "") if may_be_year else text


def _compute_axis_limits(rows: Sequence[ComparisonRow]) -> tuple[float, float]:
    """Return the limits of an axis that contains every row's value and interval."""
    values = [value for row in rows for value in (row.value, row.low, row.high) if value is not None]
    low = min(values, default=0)
    high = max(values, default=1)
    return low, high if high > low else low + 1


def render_explanations(explanations: Iterable[Explanation], target_name: str) -> str:
    """Return the HTML page of ``knnpipe explain``."""
    template = load_template("explanation.html.j2")
    return template.render(target=target_name, explanations=format_explanations(explanations))


def render_report(
    summary: Summary,
    provenance: dict[str, Any],
    svgs: dict[str, bytes],
    narrow_svgs: dict[str, bytes],
    tables: Mapping[str, pd.DataFrame],
    examples: list[RowExplanation],
    study: str = "",
) -> str:
    """Return the report as one self-contained HTML page.

    Parameters
    ----------
    summary, provenance
        The results, and the output of `build_provenance`.
    svgs, narrow_svgs
        Each figure by name, drawn for wide and for narrow screens.
    tables
        The data of each figure, and the table ``contradicted``.
    examples
        The explanations of example rows.
    study
        The name of the study that contains the experiment, if any.
    """
    per_class = [row for row in summary.test.per_class if row["model"] == summary.test.plotted_model]
    if len(per_class) > MAX_TABLE_ROWS:
        per_class = sorted(per_class, key=lambda row: row["f1"] or 0)[:MAX_TABLE_ROWS]
    # The page may be shared, so it gives file names without their directories.
    settings = {
        key: Path(value).name if key in ("data", "test_data", "figure_style") and value else value
        for key, value in provenance["settings"].items()
    }
    informative = [name for name in FIGURES if name in svgs and FIGURES[name](summary).is_informative(tables[name])]
    sections = defaultdict(list)
    for name in informative:
        if name not in _POSITIONED_FIGURES:
            sections[FIGURES[name].section].append(name)
    methods = build_methods_section(summary, provenance["versions"]["knnpipe"])
    return load_template("report.html.j2").render(
        summary=summary,
        provenance=provenance,
        settings=settings,
        study=study,
        model_comparison=compare_models(summary),
        figures={
            name: embed_figure(FIGURES[name](summary), svgs[name], narrow_svgs[name], tables[name])
            for name in informative
        },
        sections=sections,
        examples=examples,
        scores=SCORES | {summary.score: summary.get_score()},
        neighbor_models=NEIGHBOR_MODELS,
        class_scores=PER_CLASS_SCORES,
        per_class=per_class,
        grids=_tabulate_grids(tables["error_by_k"]),
        subgroups=tables["subgroups"].to_dict("records") if "subgroups" in tables else [],
        label_disagreements=tables["contradicted"].to_dict("records") if "contradicted" in tables else [],
        model_labels={model: format_model_label(summary, model) for model in summary.all_scores},
        metrics={metric: get_metric(metric).description for metric in summary.grid.metrics},
        terms=define_terms(summary),
        methods=methods,
        references=list_references(methods),
        max_rows=MAX_TABLE_ROWS,
        max_open_rows=_MAX_OPEN_TABLE_ROWS,
    )


def embed_figure(plot: object, svg: bytes, narrow: bytes, table: pd.DataFrame) -> dict[str, Any]:
    """Return a figure and its table as data URLs. In an <img>, an SVG can run no script, and its ids are isolated."""
    width_match = re.search(rb'width="([\d.]+)pt"', svg)
    return {
        "plot": plot,  # It has a title and a caption.
        "svg": f"data:image/svg+xml;base64,{b64encode(svg).decode()}",
        "narrow": f"data:image/svg+xml;base64,{b64encode(narrow).decode()}",
        "csv": f"data:text/csv;base64,{b64encode(to_csv_bytes(table)).decode()}",
        "pixels": round(float(width_match[1]) * _PIXELS_PER_POINT) if width_match else 0,
    }


def embed_report(page: str) -> str:
    """Return a page in an iframe, which isolates its styles from a notebook's."""
    return (
        f'<iframe sandbox="allow-downloads" srcdoc="{html.escape(page)}"'
        ' style="width:100%;height:42rem;border:0"></iframe>'
    )


def _tabulate_grids(candidates: pd.DataFrame) -> list[dict[str, Any]]:
    """Return one table of validation scores per model and weighting: rows are K, columns (scaling, metric)."""
    grids = []
    for (model, weights), scores in candidates[candidates.k > 0].groupby(["model", "weights"], sort=False):
        distances = list(dict.fromkeys(zip(scores.scaling, scores.metric, strict=True)))
        rows = {k: row.to_dict("records") for k, row in scores.groupby("k")}
        has_best_knn = model == KNN and scores.chosen.any()
        grids.append(
            {"model": model, "weights": weights, "distances": distances, "rows": rows, "has_best_knn": has_best_knn}
        )
    return sorted(grids, key=lambda grid: not grid["has_best_knn"])
