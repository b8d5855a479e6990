import importlib.util
import re
import sys
from types import SimpleNamespace

from snakemake.utils import min_version

min_version("9.16")

if importlib.util.find_spec("knnpipe") is None:  # The conda environment has only the libraries.
    sys.path.append(str(Path(str(workflow.current_basedir), "../../src").resolve()))

from knnpipe.config.loading import parse_study
from knnpipe.models import BASELINES
from knnpipe.models.knn import get_preprocessor_name
from knnpipe.report.plots import FIGURES
from knnpipe.snakemake_support.arguments import check_shell_safety, is_deleting_outputs, restore_config_text
from knnpipe.snakemake_support.jobs import JobFailed, cancel_rate_limit_timers
from knnpipe.snakemake_support.publishing import REPORT_FILES, RESULT_FILES, list_published_figures
from knnpipe.snakemake_support.resources import estimate_resources, is_large_file
from knnpipe.snakemake_support.terminal import exit_on_error, exit_with_error
from knnpipe.utils.system import raise_gc_threshold

raise_gc_threshold()
with exit_on_error():
    study = parse_study(restore_config_text(config))

# In every path, <experiment> is results/<name> or, in a study, results/<name>/{experiment}.
EXPERIMENT_WILDCARD = "{experiment," + "|".join(re.escape(Path(name).name) for name in study.experiments) + "}"


pathvars:
    experiment=f"results/{study.name}" if study.is_single else f"results/{study.name}/{EXPERIMENT_WILDCARD}",


# `--set-scatter search=8` divides each search among 8 jobs.
scattergather:
    search=1,


# Rules apply these one by one, since a global constraint would also bind users' rules.
WILDCARD_PATTERNS = {
    "preprocessor": "[a-z0-9-]+",
    "scaling": "[a-z0-9]+",
    "metric": r"[\w.:+-]+",
    "model": r"[\w.:]+",
    "fold": r"\d+",
    "outer_fold": r"\d+",
    "fold_label": "[^/]+",
    "k": r"\d+",
    "scatteritem": r"\d+-of-\d+",
    "figure": "|".join(FIGURES),
    "extension": "csv|svg|png|pdf|tiff",
}


def import_script(name):
    """Import workflow/scripts/<name>.py. Most jobs take milliseconds, and `script:` would start Python for each."""
    path = str(workflow.source_path(f"../scripts/{name}.py"))  # Python cannot cache bytecode for a subclass of str.
    specification = importlib.util.spec_from_file_location(name, path)
    imported = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(imported)
    return imported


job_scripts = SimpleNamespace(
    **{name: import_script(name) for name in ("data", "validation", "selection", "report", "study", "stamps")}
)
