"""Time the remaining features, each against a baseline from the same run: python benchmarks/other_paths.py [PATTERN]

Each benchmark yields (description, seconds, baseline description, baseline seconds). PATTERN selects them by name.
"""

import json
import re
import shutil
import sys
import tempfile
from functools import partial
from itertools import count
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
from sklearn.neighbors import KNeighborsClassifier
from timing import time_call, time_process
from whole_runs import KNNPIPE, ROOT, load_images, measure_disk_mb, write_data

from knnpipe import KNNClassifier, find_neighbors, load_model
from knnpipe.config.experiment import parse_config
from knnpipe.preparation import prepare_dataset

RUN_NUMBERS = count()
EMPTY_JOBS_SNAKEFILE = """
rule all:
    input: expand("{n}/{i}", n=config["jobs"], i=range(config["jobs"]))
rule empty:
    output: "{n}/{i}"
    run:
        open(output[0], "w").close()
"""


def time_run(path, *overrides, name=None):
    """Return the seconds that `knnpipe run` takes, with ``models=knn`` unless it is overridden."""
    settings = "models=knn", f"name={name or next(RUN_NUMBERS)}", *overrides
    options = [argument for setting in settings for argument in ("--set", setting)]
    return time_process(KNNPIPE, "run", path, "--target", "y", *options, cwd=path.parent).seconds


def benchmark_settings(directory):
    data = datasets.make_blobs(20_000, 16, 5).assign(site=np.arange(20_000) // 20, day=np.arange(20_000))
    path, ignore = write_data(data, directory), "ignore=site,day"
    time_run(path, ignore)
    baseline = time_run(path, ignore, name="base")
    for override in (
        "models=knn,linear,dummy",
        "folds=loo",
        "repeats=3",
        "group=site",
        "metrics=chebyshev,l3,gower",
    ):
        yield f"20,000 × 16, `{override}`", time_run(path, ignore, override), "the base run", baseline
    yield "20,000 × 16, `lags=5`", time_run(path, ignore, "time=day", "lags=5"), "the base run", baseline
    yield "20,000 × 16, K = 1…200", time_run(path, ignore, f"k_values={list(range(1, 201))}"), "the base run", baseline
    yield "an up-to-date rerun", time_run(path, ignore, name="base"), "the base run", baseline
    shutil.rmtree(Path(directory, "results/base/figures"))
    yield "regenerating the figures", time_run(path, ignore, name="base"), "the base run", baseline


def benchmark_shapes(directory):
    rng = np.random.default_rng(0)
    one_hot = pd.DataFrame(rng.integers(40, size=(20_000, 30))).add_prefix("x").map("level{}".format)
    for name, load in {
        "50,000 × 32, 1,000 classes": lambda: datasets.make_blobs(50_000, 32, 1000),
        "20,000 rows, 1,200 one-hot columns": lambda: one_hot.assign(y=np.where(one_hot.x0 < "level3", "a", "b")),
        "4,000 × 5,000": lambda: datasets.make_blobs(4000, 5000, 3),
        "Fashion-MNIST": lambda: load_images(70_000),
    }.items():
        path = write_data(load(), directory)
        yield f"{name}, with baselines", time_run(path, "models=knn,linear,dummy"), "k-NN alone", time_run(path)


def benchmark_data_types(directory):
    """Compare each data type at a typical size and at ten times that size, with the default models."""
    rng = np.random.default_rng(0)

    def make_coordinates(n_rows):
        lat, lon = rng.uniform(35, 60, n_rows), rng.uniform(-10, 30, n_rows)
        return pd.DataFrame({"lat": lat, "lon": lon, "y": np.sin(lat) + np.cos(lon) + rng.normal(0, 0.1, n_rows)})

    def make_spectra(n_rows):
        amounts = rng.random((n_rows, 4))
        peaks = np.exp(-((np.linspace(0, 1, 200) - rng.random((4, 1))) ** 2) * 100)
        rows = amounts @ peaks * rng.uniform(1, 2, (n_rows, 1)) + rng.normal(0, 0.01, (n_rows, 200))
        return pd.DataFrame(rows).add_prefix("nm").assign(y=amounts[:, 0] / amounts.sum(axis=1))

    def make_promotions(n_rows):
        store, day = np.divmod(np.arange(n_rows), 250)
        promo = rng.integers(2, size=n_rows)
        return pd.DataFrame(
            {"store": store, "day": day, "promo": promo, "y": store + 9 * promo + rng.normal(size=n_rows)}
        )

    for make_table, n_rows, overrides in (
        (make_coordinates, 20_000, ["spatial_blocks=100km"]),
        (make_spectra, 1000, ["scalings=snv"]),
        (make_promotions, 5000, ["time=day", "series=store", "lags=7", "horizon=3", "known_ahead=promo"]),
    ):
        small, large = (
            time_run(write_data(make_table(rows), directory), "models=knn,learned,linear,dummy", *overrides)
            for rows in (n_rows, 10 * n_rows)
        )
        yield f"{10 * n_rows:,} rows, `{overrides[-1]}`", large, "a tenth of the rows", small


def benchmark_jobs(directory):
    """Estimate the cost of a job as the slope of run time against the number of jobs."""
    path = write_data(datasets.make_blobs(400, 4, 2), directory)
    grid = "metrics=l2", "scalings=standard"
    time_run(path, *grid)
    small_grid, large_grid = (
        time_run(path, *grid, f"k_values={list(range(1, n_k_values + 1))}") for n_k_values in (10, 210)
    )
    Path(directory, "Snakefile").write_text(EMPTY_JOBS_SNAKEFILE)
    flags = "--cores=2", f"--workflow-profile={ROOT / 'profiles/default'}", "--quiet=all"
    small_empty, large_empty = (
        time_process(KNNPIPE.with_name("snakemake"), *flags, "--config", f"jobs={n_jobs}", cwd=directory).seconds
        for n_jobs in (50, 1050)
    )
    yield (
        "a small `knn_run`",
        (large_grid - small_grid) / 1000,
        "an empty Snakemake job",
        (large_empty - small_empty) / 1000,
    )


def benchmark_studies(directory):
    path = write_data(datasets.make_blobs(400, 6, 2), directory)
    single_split = time_run(path, "models=knn,learned,linear,dummy")
    experiments = {f"seed{i}": {"seed": i} for i in range(20)}
    for models in ("knn,linear,dummy", "knn,learned,linear,dummy"):
        separate_runs = [time_run(path, f"models={models}", f"seed={i}") for i in range(5)]
        study = time_run(path, f"models={models}", f"experiments={json.dumps(experiments)}")
        yield f"a study of 20, `{models}`", study, "4 times 5 separate runs", 4 * sum(separate_runs)
    yield "400 × 6, `outer_folds=5`", time_run(path, f"models={models}", "outer_folds=5"), "one split", single_split


def benchmark_search_scaling(directory):
    rows = datasets.make_low_rank(3_750_000, 16)
    find_neighbors(rows[:50_000], rows[-5000:], 10)
    small, large = (time_call(find_neighbors, rows[: 4 * n_rows], rows[-n_rows:], 10) for n_rows in (75_000, 750_000))
    yield "search, 3,000,000 × 16 of 5 factors", large, "a tenth of the rows and queries", small
    rng = np.random.default_rng(0)
    collinear_rows = np.eye(12)[rng.integers(12, size=20_000)] * rng.uniform(1, 9, (20_000, 1))
    labels = rng.integers(2, size=20_000)
    times = [
        time_call(
            lambda m=m: KNNClassifier(metric=m, scaling="none").fit(collinear_rows, labels).predict(collinear_rows)
        )
        for m in ("cosine", "l2")
    ]
    yield "estimator, 20,000 rows in 12 directions, cosine", times[0], "l2", times[1]


def benchmark_large_run(directory):
    rows = datasets.make_low_rank(3_000_000, 16)
    data = {
        "X": rows,
        "y": (rows[:, 0] * rows[:, 1] + np.random.default_rng(0).normal(size=len(rows)) > 0).astype(int),
    }
    small = time_run(write_data({name: part[:300_000] for name, part in data.items()}, directory))
    arguments = "run", write_data(data, directory), "--target", "y", "--set", "models=knn", "--set", "name=large"
    seconds, memory, _ = time_process(KNNPIPE, *arguments, cwd=directory)
    disk = measure_disk_mb(Path(directory, "results/large"))
    yield (
        f"3,000,000 × 16 of 5 factors ({memory:,.0f} MB, {disk:,.0f} MB of disk)",
        seconds,
        "a tenth of it",
        small,
    )


def benchmark_reading(directory):
    for name, load in {
        "1,000,000 × 20": lambda: datasets.make_blobs(1_000_000, 20, 2),
        "70,000 × 784": lambda: (
            pd.DataFrame(datasets.load_fashion_mnist()[0]).add_prefix("x").assign(y=datasets.load_fashion_mnist()[1])
        ),
    }.items():
        path = write_data(load(), directory)
        for description, overrides in (
            ("read", {"group": "none", "time": "none"}),
            ("read and infer the split of", {}),
        ):
            config = parse_config({"data": path, "target": "y", **overrides})
            prepare_dataset(config.data)
            yield (
                f"{description} a {name} CSV",
                time_call(partial(prepare_dataset, config.data, threads=2)),
                "`pandas.read_csv`",
                time_call(pd.read_csv, path),
            )


def benchmark_prediction(directory):
    data = datasets.make_blobs(1_020_000, 16, 5)
    time_run(write_data(data[:20_000], directory), name="model")
    script = (
        "import sys, pandas as pd; from sklearn.neighbors import KNeighborsClassifier as K;"
        "a, b = pd.read_csv('data.csv')[:15000], pd.read_csv('new.csv'); m = K(51, n_jobs=2).fit(a.iloc[:, :-1], a.y);"
        "pd.DataFrame(m.predict_proba(b.iloc[:, :-1])).to_csv('sklearn.csv')"
    )
    for n_rows in (1, 1_000_000):
        data[-n_rows:].to_csv(Path(directory, "new.csv"), index=False)
        seconds, memory, _ = time_process(
            KNNPIPE, "predict", "results/model", "new.csv", "-o", "out.csv", cwd=directory
        )
        peer_seconds = time_process(sys.executable, "-c", script, cwd=directory).seconds
        yield f"`predict`, {n_rows:,} rows ({memory:.0f} MB)", seconds, "a scikit-learn script", peer_seconds


def benchmark_python_api(directory):
    for n_rows, n_features, n_queries in ((300, 4, 100), (100_000, 3, 20_000), (50_000, 50, 10_000), (50_000, 50, 1)):
        data = datasets.make_blobs(n_rows + n_queries, n_features, 3)
        X, y = data.iloc[:, :-1].to_numpy().copy(), pd.factorize(data.y)[0]
        models = KNNClassifier().fit(X[:n_rows], y[:n_rows]), KNeighborsClassifier(n_jobs=2).fit(X[:n_rows], y[:n_rows])

        def predict(model):
            (model.fit(X[:n_rows], y[:n_rows]) if n_queries > 1 else model).predict(X[n_rows:])  # noqa: B023

        description = f"fit and predict {n_queries:,}" if n_queries > 1 else "predict 1"
        yield (
            f"estimator, {n_rows:,} × {n_features}, {description}",
            time_call(predict, models[0]),
            "scikit-learn",
            time_call(predict, models[1]),
        )
    interpreter_seconds = time_process(sys.executable, "-c", "pass").seconds
    yield (
        "`import knnpipe`",
        time_process(sys.executable, "-c", "import knnpipe").seconds,
        "bare Python",
        interpreter_seconds,
    )
    yield "`knnpipe --help`", time_process(KNNPIPE, "--help").seconds, "bare Python", interpreter_seconds


def benchmark_heavy_runs(directory):
    """Time the runs that fit many or large models, with the default models."""
    models = "models=knn,learned,linear,dummy"
    weather = pd.read_csv(ROOT / "resources/seattle-weather.csv")[["date", "temp_max", "temp_min", "wind"]]
    path, forecast = write_data(weather.rename(columns={"temp_max": "y"}), directory), (models, "time=date", "lags=7")
    yield "1,461 days, `horizon=60`", time_run(path, *forecast, "horizon=60"), "`horizon=1`", time_run(path, *forecast)
    many, few = (time_run(write_data(datasets.make_blobs(20_000, 32, n), directory), models) for n in (1000, 10))
    yield "20,000 × 32, 1,000 classes", many, "10 classes", few
    large, small = (time_run(write_data(datasets.make_texts(n), directory), models) for n in (200_000, 20_000))
    yield "200,000 texts of 15 words", large, "a tenth of the rows", small


def benchmark_saved_model(directory):
    data = datasets.make_blobs(120_000, 16, 5)
    path = write_data(data[:20_000], directory)
    time_run(path, "models=knn,learned", "k_values=25", name="model")
    yield "20,000 × 16, `metrics=braycurtis`", time_run(path, "metrics=braycurtis"), "l1", time_run(path, "metrics=l1")

    def time_command(command, n_rows):
        data[-n_rows:].to_csv(Path(directory, "new.csv"), index=False)
        output = {"explain": "page.html", "evaluate": f"evaluation{n_rows}", "predict": "out.csv"}[command]
        return time_process(KNNPIPE, command, "results/model", "new.csv", "-o", output, cwd=directory).seconds

    for command, n_rows in (("explain", 500), ("evaluate", 500), ("evaluate", 100_000)):
        yield (
            f"`{command}`, {n_rows:,} rows",
            time_command(command, n_rows),
            "`predict`",
            time_command("predict", n_rows),
        )
    model, row = load_model(Path(directory, "results/model")), data[-1:]
    peer = KNeighborsClassifier(25).fit(data.iloc[:20_000, :-1], data.y[:20_000])
    model.predict(row, "learned")
    seconds, peer_seconds = time_call(model.predict, row, "learned"), time_call(peer.predict_proba, row.iloc[:, :-1])
    yield "a warm `predict` of one row of 16 features", seconds, "scikit-learn", peer_seconds


BENCHMARKS = (
    benchmark_settings,
    benchmark_shapes,
    benchmark_data_types,
    benchmark_jobs,
    benchmark_studies,
    benchmark_search_scaling,
    benchmark_large_run,
    benchmark_reading,
    benchmark_prediction,
    benchmark_python_api,
    benchmark_heavy_runs,
    benchmark_saved_model,
)


def main():
    pattern = sys.argv[1] if sys.argv[1:] else ""
    print("| case | seconds | baseline | baseline seconds | ratio |\n|---|---|---|---|---|")
    for benchmark in BENCHMARKS:
        if re.search(pattern, benchmark.__name__):
            with tempfile.TemporaryDirectory() as directory:
                for case, seconds, baseline, baseline_seconds in benchmark(directory):
                    ratio = seconds / baseline_seconds
                    print(f"| {case} | {seconds:.3g} | {baseline} | {baseline_seconds:.3g} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
