"""Compare end-to-end run times with those of two scripts: python benchmarks/whole_runs.py [PATTERN]

A time marked ~ is extrapolated from a part of one fold, as peer_scripts.py describes.
"""

import re
import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
from isolated import get_peer_python
from timing import time_call, time_process

import knnpipe

ROOT = Path(__file__).resolve().parents[1]
KNNPIPE = Path(sys.executable).with_name("knnpipe")


def load_images(n_rows):
    images, labels = datasets.load_fashion_mnist()
    return {"X": images[:n_rows], "y": labels[:n_rows]}


# name: (loader, the fraction of a fold on which each of the two scripts is timed, or 0 to run all of it)
CASES = {
    "penguins, 344 x 7": (
        lambda: pd.read_csv(ROOT / "resources/penguins.csv").rename(columns={"species": "y"}),
        0,
        0,
    ),
    "6,000 x 85": (lambda: datasets.make_blobs(6000, 85, 2), 0, 0),
    "letters, 20,000 x 16": (
        lambda: pd.read_csv(datasets.get_uci_path("letter-recognition.data")).rename(columns={"Letter": "y"}),
        0,
        0,
    ),
    "images, 6,000 x 784": (lambda: load_images(6000), 0, 0),
    "Fashion-MNIST, 70,000 x 784": (lambda: load_images(70_000), 0.1, 0.5),
    "100,000 x 20": (lambda: datasets.make_blobs(100_000, 20, 2), 0.05, 0.3),
    "1,000,000 x 20": (lambda: datasets.make_blobs(1_000_000, 20, 2), 0.005, 0.02),
}


def write_data(data, directory):
    """Write a dict of arrays as .npz or a data frame as CSV, and return the path."""
    if isinstance(data, dict):
        path = Path(directory, "data.npz")
        np.savez(path, **data)
    else:
        path = Path(directory, "data.csv")
        data.to_csv(path, index=False)
    return path


def measure_disk_mb(directory):
    return sum(path.stat().st_size for path in directory.rglob("*")) / 2**20


def time_peer_script(name, path, fraction):
    python = get_peer_python() if name == "expert" else sys.executable  # For scikit-learn-intelex.
    result = time_process(python, ROOT / "benchmarks/peer_scripts.py", name, path, fraction)
    return float(result.last_token) if fraction else result.seconds


def compare_runs(name, data, fractions, directory):
    """Print the table rows of one case."""
    path = write_data(data, directory)
    command = KNNPIPE, "run", path, "--target", "y", "--cores", 2
    if not any(fractions):  # Compile the kernels. For large data, that time is negligible.
        time_process(*command, "--set", "name=warmup", cwd=directory)
    default_seconds = time_process(*command, "--set", "name=default", cwd=directory).seconds
    seconds, memory_mb, _ = time_process(*command, "--set", "models=knn", cwd=directory)
    disk_mb = measure_disk_mb(Path(directory, "results/data"))
    columns = [name, f"{default_seconds:.1f} s", f"{seconds:.1f} s", f"{memory_mb:,.0f} / {disk_mb:,.0f}"]
    peer_seconds = {}
    for script, fraction in zip(("grid", "expert"), fractions, strict=True):
        peer_seconds[script] = time_peer_script(script, path, fraction)
        columns += [f"{'~' * bool(fraction)}{peer_seconds[script]:,.1f} s", f"{peer_seconds[script] / seconds:.1f}×"]
    print(f"| {' | '.join(columns)} |", flush=True)
    if name.startswith("penguins"):
        knnpipe.tune(data, "y", models="knn")  # Import the libraries.
        seconds = time_call(lambda: knnpipe.tune(data, "y", models="knn"))
        grid_ratio, expert_ratio = (value / seconds for value in peer_seconds.values())
        print(f"| the same, `knnpipe.tune` | | {seconds:.2f} s | | | {grid_ratio:.1f}× | | {expert_ratio:.1f}× |")


def main():
    pattern = sys.argv[1] if sys.argv[1:] else ""
    print(
        "| data | default models | `models: knn` | memory / disk, MB | GridSearchCV | ratio"
        " | expert's script | ratio |\n|---|---|---|---|---|---|---|---|"
    )
    for name, (load, *fractions) in CASES.items():
        if re.search(pattern, name):
            with tempfile.TemporaryDirectory() as directory:
                compare_runs(name, load(), fractions, directory)


if __name__ == "__main__":
    main()
