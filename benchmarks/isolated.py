"""Run the peers that have no build for Python 3.15 in the Python 3.14 environment of `make bench-setup`.

That environment has no knnpipe, and another version of pandas. So the modules that it imports use no 3.15 syntax and
import their peers inside functions, and only NumPy arrays and built-in types cross the process boundary.
"""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path


def get_peer_python():
    """Return the path of the peers' interpreter, or exit if it does not exist."""
    path = Path(__file__).resolve().parents[1] / ".venv/peers/bin/python"
    if not path.exists():
        sys.exit(f"{path} does not exist. Run `make bench-setup`.")
    return path


def call_isolated(function, *args):
    """Return ``function(*args)``, evaluated in the peers' environment. It must be defined in an importable module.

    To exclude start-up and data transfer from a measurement, time the work inside ``function``.
    """
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory, "result.pickle")
        subprocess.run([get_peer_python(), __file__, result_path], input=pickle.dumps((function, args)), check=True)
        return pickle.loads(result_path.read_bytes())


if __name__ == "__main__":
    function, args = pickle.load(sys.stdin.buffer)
    Path(sys.argv[1]).write_bytes(pickle.dumps(function(*args)))
