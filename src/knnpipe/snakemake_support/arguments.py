"""Checks of Snakemake's command line, which it forwards to cluster jobs."""

import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from knnpipe.errors import SettingsError


def restore_config_text(config: Mapping[str, Any]) -> dict[str, Any]:
    """Undo the conversion of a ``--config`` value such as ``2024_02`` or ``007`` to a number."""
    restored = dict(config)
    for key, _, text in (argument.partition("=") for argument in sys.argv):
        with suppress(ValueError):
            if type(config.get(key)) in (int, float) and config[key] == float(text):
                restored[key] = text
    return restored


def is_deleting_outputs() -> bool:
    """Return whether Snakemake was called with ``--delete-all-output``, and not for a dry run."""
    is_dry_run = any(re.fullmatch(r"-[a-z]*n[a-z]*|--dry-?run", argument) for argument in sys.argv)
    return not is_dry_run and any(argument.startswith("--delete-a") for argument in sys.argv)


def check_shell_safety(paths: Iterable[str], is_wrapped: bool) -> None:
    """Raise `SettingsError` if a shell would evaluate a path or a ``--config`` value in a cluster job's command.

    Snakemake quotes arguments with `repr`, which a shell reads differently if it has escapes, or shell syntax in double
    quotes. ``is_wrapped`` means that the executor also puts the command in double quotes, as Slurm's does by default.
    """
    for text in (*paths, *(argument for argument in sys.argv if re.match(r"\w+=", argument))):
        has_expansion = "$" in text or "`" in text
        if repr(text)[1:-1] != text or ("'" in text and has_expansion):
            raise SettingsError(
                f"Snakemake cannot pass {text} to a cluster job, since it has a backslash, a nonprinting character, or"
                " an apostrophe together with $, a backtick or a double quote."
                " Give the settings in a --configfile, and use a name and a working directory without those."
            )
        if has_expansion and is_wrapped:
            raise SettingsError(
                f"A shell would evaluate {text} in a cluster job's command."
                " Use profiles/slurm, or pass --slurm-pass-command-as-script."
            )
