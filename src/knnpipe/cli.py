"""The ``knnpipe`` command. Heavy imports are lazy, so that ``--help`` is fast."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
lazy import pandas as pd
lazy from rich.console import Console
lazy from rich.markdown import Markdown
lazy from rich.progress import BarColumn, Progress, TimeElapsedColumn

from knnpipe.errors import KnnpipeError, format_count, prefix_error_lines
from knnpipe.utils.storage import expand_path
from knnpipe.utils.system import configure_stream_encoding, raise_gc_threshold
lazy from knnpipe.check import check as check_config
lazy from knnpipe.config.loading import load_raw_config
lazy from knnpipe.evaluation import check_output_directory, evaluate_model
lazy from knnpipe.inference.explanations import Explanation, build_explanation_table, explain_rows
lazy from knnpipe.inference.prediction_table import PredictionRequest, predict_batches
lazy from knnpipe.notices import Notice
lazy from knnpipe.report.page import render_explanations
lazy from knnpipe.saved_model import load_model
lazy from knnpipe.snakemake_support.launch import WORKFLOW_ROOT, launch_workflow
lazy from knnpipe.utils.storage import replace_output, write_text
lazy from knnpipe.utils.tables import to_csv_bytes, write_csv

app = typer.Typer(
    help="Tune, evaluate and apply k-nearest-neighbor (k-NN) models on tabular data.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting (see `knnpipe settings`). May be repeated."),
]
ReadOverrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="An option for reading the file, such as date_order=dmy."),
]
ConfigPath = Annotated[Path | None, typer.Option("--config", help="A YAML file of settings.")]
DataPath = Annotated[str | None, typer.Argument(help="A table: delimited text, Excel, Parquet, Stata, SPSS and more.")]
ModelPath = Annotated[Path, typer.Argument(help="An experiment's results directory, or its model.npz.")]
ModelName = Annotated[str | None, typer.Option(help="knn, learned, linear or dummy. By default, the selected model.")]
AllowImport = Annotated[
    bool,
    typer.Option(
        "--allow-import",
        help="Import and run the custom functions that the model file names. Use only with a trusted file.",
    ),
]


@app.command()
def check(
    data: DataPath = None,
    target: Annotated[str | None, typer.Option(help="The column to predict.")] = None,
    config_path: ConfigPath = None,
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the inferred settings to this new YAML file.")
    ] = None,
) -> None:
    """Show the inferred task, split and feature types, without fitting a model."""
    if output and expand_path(output).exists():
        raise KnnpipeError(f"--output is {str(output)!r}, which exists. Name a new file.")
    result = check_config(load_raw_config(config_path, overrides or [], data=data, target=target))
    print(*result.lines, sep="\n")
    if output:
        write_text(expand_path(output), result.to_yaml())
        print(f"Wrote the settings to {output}.")


@app.command(epilog="Arguments after -- are passed to Snakemake: -- --dry-run, or -- --profile slurm.")
def run(
    context: typer.Context,
    data: DataPath = None,
    targets: Annotated[
        list[str] | None,
        typer.Option("--target", help="The column to predict. Repeat it to run one experiment per target."),
    ] = None,
    config_path: ConfigPath = None,
    overrides: Overrides = None,
    cores: Annotated[int | None, typer.Option(min=1, help="The number of cores to use. By default, all.")] = None,
) -> None:
    """Select a model by cross-validation, test it, and write the results and the report to results/<name>/."""
    target = targets[0] if targets and len(targets) == 1 else targets or None
    raw_config = load_raw_config(config_path, overrides or [], data=data, target=target)
    raise typer.Exit(launch_workflow(raw_config, cores, context.obj))


@app.command()
def predict(
    results: ModelPath,
    data: Annotated[Path, typer.Argument(help="The rows to predict. Columns are matched by name.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A CSV file. By default, stdout.")] = None,
    model: ModelName = None,
    interval: Annotated[
        float | None,
        typer.Option(help="Add conformal prediction intervals or sets with this nominal coverage, such as 0.9."),
    ] = None,
    neighbors: Annotated[int, typer.Option(min=0, help="The number of nearest neighbors to list per prediction.")] = 0,
    overrides: ReadOverrides = None,
    allow_import: AllowImport = False,
) -> None:
    """Write one row of predictions for each row of a table."""
    results, data = expand_path(results), expand_path(data)
    request = PredictionRequest(load_model(results, allow_import=allow_import), model, interval, neighbors)
    batches = predict_batches(request, data, load_raw_config(None, overrides or []))
    if output is None:
        for index, batch in enumerate(batches):
            sys.stdout.buffer.write(to_csv_bytes(batch, header=index == 0))
    else:
        _write_predictions(batches, _validate_output_path(output, data, results))
    _print_notices("Warning", request.warnings)
    _print_notices("Note", request.notes)


@app.command()
def evaluate(
    results: ModelPath,
    data: Annotated[Path, typer.Argument(help="Labeled rows. Columns are matched by name.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A directory for summary.json, predictions.csv and report.html."),
    ] = None,
    model: ModelName = None,
    group: Annotated[
        str | None, typer.Option(help="The group column for confidence intervals. By default, that of the run.")
    ] = None,
    subgroups: Annotated[
        list[str] | None,
        typer.Option(help="A column that defines subgroups to score. May be repeated. By default, those of the run."),
    ] = None,
    overrides: ReadOverrides = None,
    allow_import: AllowImport = False,
) -> None:
    """Score a saved model on a labeled table, without refitting, and test its features for drift."""
    if output is not None:
        check_output_directory(expand_path(output))
    models = load_model(expand_path(results), allow_import=allow_import)
    evaluation = evaluate_model(models, data, model, group, subgroups, load_raw_config(None, overrides or []))
    print(evaluation)
    if output is not None:
        evaluation.save(output)
        print(f"Wrote summary.json, predictions.csv and report.html to {output}.", file=sys.stderr)


@app.command()
def explain(
    results: ModelPath,
    data: Annotated[Path, typer.Argument(help="The rows to explain. Columns are matched by name.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .html page or a CSV file. By default, stdout.")
    ] = None,
    model: ModelName = None,
    interval: Annotated[
        float | None, typer.Option(help="The nominal coverage of the prediction intervals or sets. By default, 0.9.")
    ] = None,
    overrides: ReadOverrides = None,
    allow_import: AllowImport = False,
) -> None:
    """Explain each row's prediction by its nearest neighbors in the training data."""
    results, data = expand_path(results), expand_path(data)
    models = load_model(results, allow_import=allow_import)
    warnings: list[Notice] = []
    out_of_distribution_count = 0

    def count_out_of_distribution(explanation: Explanation) -> Explanation:
        nonlocal out_of_distribution_count
        out_of_distribution_count += int(explanation.uncertainty["far"].sum())
        return explanation

    batches = explain_rows(models, data, model, load_raw_config(None, overrides or []), warnings, interval)
    explanations = map(count_out_of_distribution, batches)
    if output is None:
        sys.stdout.buffer.write(to_csv_bytes(build_explanation_table(explanations)))
    else:
        output = _validate_output_path(output, data, results)
        with replace_output(output) as temporary_path:
            if output.suffix.lower() in (".html", ".htm"):
                write_text(temporary_path, render_explanations(explanations, models.schema.target.name))
            else:
                write_csv(temporary_path, build_explanation_table(explanations))
        print(f"Wrote {output}. It contains rows of the training data.", file=sys.stderr)
    if out_of_distribution_count:
        rows = format_count(out_of_distribution_count, "row")
        print(f"Warning: the input has {rows} out of distribution, as marked in the output.", file=sys.stderr)
    _print_notices("Warning", warnings)


@app.command()
def settings() -> None:
    """List every setting, with its default and its meaning."""
    Console().print(Markdown((WORKFLOW_ROOT / "config/README.md").read_text("utf-8"), hyperlinks=True))


def _print_notices(label: str, notices: Iterable[Notice]) -> None:
    for notice in notices:
        print(f"{label}: {notice}", file=sys.stderr)


def _validate_output_path(output: Path, data: Path, results: Path) -> Path:
    """Return the expanded path, or raise an error if it is an input, a user's own file, or of another format."""
    output = expand_path(output)
    inputs = data, results, results / "model.npz"
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise KnnpipeError(f"--output is {str(output)!r}, which is an input. Name another file.")
    if output.suffix.lower() in (".xlsx", ".xls", ".parquet"):
        raise KnnpipeError(f"--output is {str(output)!r}, but tables are written as CSV. Name a .csv file.")
    if output.is_file() and not _is_replaceable(output):
        raise KnnpipeError(f"--output is {str(output)!r}, which knnpipe did not write. Name another file.")
    return output


def _is_replaceable(path: Path) -> bool:
    """Return whether a file is an output of predict or explain, or is empty, as one from ``mktemp`` is."""
    with path.open("rb") as file:
        prefix = file.read(2**20)
    header = set(prefix.partition(b"\n")[0].strip().split(b","))
    is_table = header >= {b"predicted", b"far"} or header >= {b"predicted", b"neighbor", b"rank"}
    return not prefix or is_table or b'<meta name="generator" content="knnpipe explain">' in prefix[:1000]


def _write_predictions(batches: Iterable[pd.DataFrame], output: Path) -> None:
    console = Console(stderr=True)
    columns = "Predicting", BarColumn(), "{task.completed:,} rows", TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    row_count = out_of_distribution_count = 0
    with replace_output(output) as temporary_path, temporary_path.open("wb") as file, progress:
        task = progress.add_task("", total=None)
        for index, batch in enumerate(batches):
            file.write(to_csv_bytes(batch, header=index == 0))
            row_count += len(batch)
            out_of_distribution_count += int(batch["far"].sum())
            progress.update(task, completed=row_count)
    warning = (
        f" {out_of_distribution_count:,} of them are out of distribution: see the column 'far'."
        if out_of_distribution_count
        else ""
    )
    print(f"Wrote {row_count:,} rows to {output}.{warning}", file=sys.stderr)


def main() -> None:
    """Run the command line. The arguments of ``run`` that follow ``--`` are passed on to Snakemake."""
    arguments = sys.argv[1:]
    configure_stream_encoding()
    raise_gc_threshold()
    separator_index = arguments.index("--") if arguments[:1] == ["run"] and "--" in arguments else len(arguments)
    try:
        app(arguments[:separator_index], obj=arguments[separator_index + 1 :], prog_name="knnpipe")
    except (KnnpipeError, OSError) as error:
        sys.exit(prefix_error_lines(str(error)))
