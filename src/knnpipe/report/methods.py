"""The report's methods section, and its definitions of terms. `references.REFERENCES` has every work that it cites."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from knnpipe.datasets.coordinates import SPATIAL_GROUPS
from knnpipe.datasets.dataset import ROW_ORDER
from knnpipe.errors import format_count
from knnpipe.model_selection.splitters import ForwardChaining, KFold
from knnpipe.models import BASELINES, KNN, MODELS
from knnpipe.models.base import Candidate
from knnpipe.neighbors.metrics import get_metric
from knnpipe.preprocessing.scalings import LEARNED
from knnpipe.report.methods_data import describe_data, describe_partitions, describe_preprocessing, format_names
from knnpipe.report.provenance import get_versions
from knnpipe.report.summary import Summary
from knnpipe.report.wording import (
    capitalize_sentence,
    describe_split,
    describe_validation,
    format_hyperparameters,
    format_list,
    format_model_name,
)
from knnpipe.scoring.scores import CLASS_WEIGHT_OBJECTIVES, SINGLE_CLASS_RATES
from knnpipe.utils.formatting import format_number, format_score

_LINK_NAMES: dict[float | None, str] = {0.5: "square root", 0.0: "logarithm"}  # By power.
_WEIGHT_NAMES = {
    "distance": "inverse distance",
    "inverse_square": "inverse squared distance",
}
_LIBRARY_NAMES = {"numpy": "NumPy", "scipy": "SciPy", "pandas": "pandas", "numba": "Numba"}


def build_methods_section(summary: Summary, version: str) -> list[str]:
    """Return the paragraphs of the methods section. ``version`` is that of knnpipe."""
    paragraphs = [
        [*describe_data(summary), *describe_partitions(summary)],
        [*describe_preprocessing(summary)],
        [*_describe_neighbor_models(summary), *_describe_baselines(summary)],
        [*_describe_selection(summary), *_describe_selected_model(summary)],
        [*_describe_decision_rule(summary)],
        [*_describe_evaluation(summary), *_describe_intervals(summary)],
        [_describe_software(summary, version)],
    ]
    return [" ".join(sentences) for sentences in paragraphs if sentences]


def define_terms(summary: Summary) -> str:
    """Return a paragraph that defines the terms of the conclusion."""
    score = summary.get_score()
    selection = summary.selection
    label = capitalize_sentence(score.label) if score.task else score.label  # A function's name keeps its case.
    text = f"{label} is {score.definition}."
    text += " Higher is better." if score.sign > 0 else " Lower is better."
    text += " Plain k-NN predicts from the K nearest training rows."
    if selection.best_learned:
        text += (
            " Learned k-NN adds the weighted residuals of the K nearest rows, under a learned metric, to the base"
            " prediction of an additive model."
        )
    if "relative" in summary.grid.scalings:
        text += f" Relative scaling subtracts {summary.features.relative_to} from the target and the numeric features."
    if selection.best_neighbor_model == KNN:
        metric = str(selection.best_knn.metric)
        text += f" The {metric} distance is {get_metric(metric).description}."
    if "dummy" in summary.test.scores and not summary.forecast.is_enabled:
        text += " The dummy baseline ignores the features."
    return text


def _format_values(values: list[int] | list[str]) -> str:
    return ", ".join(map(str, values))


def _describe_neighbor_models(summary: Summary) -> Iterator[str]:
    grid = summary.grid
    weights = [_WEIGHT_NAMES.get(name, name) for name in grid.weights]
    yield (
        "Plain k-nearest neighbors (k-NN; Cover and Hart, 1967) was tuned by grid search over K"
        f" ({_format_values(grid.knn_k_values)}), the distance metric ({_format_values(grid.metrics)}), the neighbor"
        f" weights ({_format_values(weights)}) and the feature scaling ({_format_values(grid.scalings)})."
    )
    if "optimal" in grid.weights:
        yield "The optimal weights depend on a neighbor's rank and on the number of features (Samworth, 2012)."
    if "relative" in grid.scalings:
        subject = "the numeric features" if summary.target.classes else "the numeric features and the target"
        yield f"Relative scaling subtracted {summary.features.relative_to} from {subject}."
    yield "The neighbor search was exact, and rows tied at the K-th distance shared the remaining votes equally."
    for model, k_values in grid.k_values.items():
        info = MODELS[model].info
        if model != KNN:
            yield f"{capitalize_sentence(info.label)} (K = {_format_values(k_values)}) {info.method}."
        if model == LEARNED:
            yield from _describe_learned_model(summary)


def _describe_learned_model(summary: Summary) -> Iterator[str]:
    fit = summary.fit
    yield (
        "The base prediction came from a generalized additive model (Hastie and Tibshirani, 1986), whose penalties"
        " maximized the marginal likelihood (MacKay, 1992), and was shrunk toward the training"
        f" {'class frequencies' if summary.target.classes else 'mean'}. Two feature embeddings (a diagonal"
        " scaling with an l1 kernel, and a linear transformation with an l2 kernel), the kernel parameters and the"
        " shrinkage factor were fitted by stochastic gradient descent on the leave-one-out error."
        " Neighbors were found by Euclidean distance in the concatenated embeddings, and the simple kriging weights"
        " (Cressie, 1993) of the two kernels were averaged."
    )
    if summary.target.classes:
        yield "Class probabilities were calibrated by a softmax regression on leave-one-out predictions."
    if fit.shrinkage is not None:
        rows = "all rows" if summary.nested else "the training set"
        step = " for horizon 1" if summary.forecast.is_multi_step else ""
        link = _LINK_NAMES.get(fit.link_power)
        transformation = f", and the additive model was fitted to the {link} of the target" if link else ""
        yield (
            f"In the fit on {rows}{step}, the shrinkage factor was {format_number(fit.shrinkage, 3)} (1 leaves the"
            f" additive model unchanged, and 0 makes it constant){transformation}."
        )


def _describe_baselines(summary: Summary) -> Iterator[str]:
    baselines = [
        f"{format_model_name(summary, model)} {info.method}".strip()
        for model, info in BASELINES.items()
        if model in summary.test.scores
    ]
    if baselines:
        yield f"The {'baselines were' if len(baselines) > 1 else 'baseline was'} {format_list(baselines)}."
    estimators = summary.grid.external_estimators
    external = [
        f"{estimators[model]} (“{format_model_name(summary, model)}”)" if model in estimators else model
        for model in summary.test.scores
        if model not in MODELS
    ]
    if external:
        yield (
            f"For comparison only, we fitted {format_list(external)} on the same splits, with standardized and one-hot"
            " encoded features and no further tuning. They count as combinations below, but could not be selected."
        )
    if truncated := [format_model_name(summary, model) for model in summary.fit.truncated_models]:
        yield f"To limit its run time, the fit of {format_list(truncated)} was stopped early or used a sample of rows."


def _describe_selection(summary: Summary) -> Iterator[str]:
    split, grid, label = summary.split, summary.grid, summary.get_score().label
    rows = "the training rows of each outer fold" if summary.nested else "the training set"
    yield (
        f"On {rows}, we compared {format_count(grid.n_candidates, 'combination')} of model and hyperparameters by"
        f" {label}, using {describe_validation(split)}."
    )
    if split.splitter_name == KFold.name and not (split.has_predefined_folds or split.external_splitter):
        assignment = describe_split(replace(split, has_predefined_test=False), bool(summary.target.classes)).assignment
        yield f"These folds were assigned {assignment}."
    if split.splitter_name == ForwardChaining.name and summary.forecast.is_multi_step and not split.external_splitter:
        yield "The folds followed a warm-up period, normally two fifths of the time steps, that was never validated."
    direction = "highest" if summary.get_score().sign > 0 else "lowest"
    mean = "mean " if split.n_folds * split.n_repeats > 1 else ""
    if grid.selection_rule == "one_se":
        yield (
            f"The model with the {direction} {mean}validation {label} was selected, and each k-NN model took the"
            " largest K within one standard error of its best score (Breiman et al., 1984)."
        )
    else:
        yield (
            f"The combination with the {direction} {mean}validation {label} was selected. Ties within a model went to"
            " the larger K, and ties between models followed the order dummy, plain k-NN, learned k-NN, linear."
        )
    if "min_sensitivity" in summary.threshold.criterion:
        yield "Combinations that could not reach the required sensitivity were ranked last."
    elif summary.score in SINGLE_CLASS_RATES and summary.target.positive_class:
        yield "A combination was eligible only if its balanced accuracy above chance was at least half of the best."
    if summary.target.rare_classes:
        yield f"Macro averages excluded the rare classes: {format_names(summary.target.rare_classes)}."


def _format_candidate(summary: Summary, candidate: Candidate) -> str:
    name = format_model_name(summary, candidate.model)
    return f"{name} with {format_hyperparameters(candidate)}" if candidate.k else name


def _describe_selected_model(summary: Summary) -> Iterator[str]:
    selection, label = summary.selection, summary.get_score().label
    selected = _format_candidate(summary, selection.selected)
    if summary.nested:
        fold_counts = Counter(_format_candidate(summary, candidate) for candidate in summary.nested.fold_candidates)
        counts = (f"{name} ({format_count(count, 'fold')})" for name, count in fold_counts.most_common())
        yield f"The outer folds selected {'; '.join(counts)}."
        yield f"For the saved model, the same selection was run on all rows, and selected {selected}."
    else:
        yield f"The selected model was {selected}."
    validation = selection.validation_scores[selection.selected_model]
    if validation.mean is not None:
        spread = "" if validation.std is None else f" ± {format_score(validation.std)} (mean ± s.d. over folds)"
        corrected = ""
        if selection.corrected_score is not None and selection.corrected_score != validation.mean:
            corrected = (
                f", or {format_score(selection.corrected_score)} after a bootstrap correction for selection bias"
                " (Tsamardinos et al., 2018)"
            )
        yield f"Its validation {label} was {format_score(validation.mean)}{spread}{corrected}."
    if not selection.selected.k:
        best = selection.best_candidates[selection.best_neighbor_model]
        yield f"The best k-NN model was {_format_candidate(summary, best)}."


def _describe_decision_rule(summary: Summary) -> Iterator[str]:
    """Yield how probabilities became predicted classes. There is nothing to yield in regression."""
    threshold, powers = summary.threshold, summary.grid.class_weight_powers
    if not summary.target.classes:
        return
    if threshold.value is None:
        yield f"The predicted class was the one with the highest {'weighted ' if powers else ''}probability."
    else:
        relation = "was at least" if threshold.criterion else "exceeded"
        yield (
            f"A row was classified as “{summary.target.positive_class}” if its predicted probability {relation} the"
            f" decision threshold, which was {format_number(threshold.value, 3)} for the saved model."
        )
    is_tuned = bool(threshold.criterion.keys() - {"threshold"})
    if is_tuned:
        objective = "minimize the cost, with a false negative costing {} times as much as a false positive"
        if "min_sensitivity" in threshold.criterion:
            objective = "maximize specificity at an expected sensitivity of at least {} on new rows"
        (value,) = threshold.criterion.values()
        yield (
            "Each combination's threshold was tuned on its pooled out-of-fold predictions to"
            f" {objective.format(format_number(value))}."
        )
        if summary.selection.selected_model != KNN:
            yield "It was transferred to the refitted model by quantile matching on the negative training rows."
    elif threshold.criterion:
        yield "This threshold was specified in advance, and was not tuned."
    elif powers or summary.selection.class_weight_power:
        objective = summary.get_score(CLASS_WEIGHT_OBJECTIVES.get(summary.score)).label
        values = f" ({', '.join(f'{power:g}' for power in powers)})" if powers else ""
        subject = "The weights" if threshold.value is None else "It follows from class weights, which"
        yield (
            f"{subject} were the training class frequencies to the power −p, with p{values} tuned per combination by"
            f" validation {objective}. The saved model had p = {summary.selection.class_weight_power:g}."
        )
    elif threshold.value is not None:
        yield "This is the default threshold, and it was not tuned."
    if not threshold.criterion:
        yield "In plain k-NN, a tied vote went to the class of the nearest neighbor."


def _describe_evaluation(summary: Summary) -> Iterator[str]:
    counts = summary.row_counts
    if summary.nested:
        yield (
            "Each outer fold was predicted by the model that was selected and refitted without it, and the test"
            " scores were computed on the pooled predictions. They estimate the performance of the selection"
            " procedure, not that of any one hyperparameter combination."
        )
    else:
        yield "Each model's best combination was refitted on the training set and evaluated once on the test set."
    has_test_rows = counts.fitted > counts.non_test
    yield f"The saved model was fitted on {counts.fitted:,} rows{', including test rows' if has_test_rows else ''}."
    groupings = (entry.grouping for entry in summary.selection.unseen_group_scores)
    phrases = {ROW_ORDER: "blocks of consecutive rows", SPATIAL_GROUPS: "spatial blocks"}
    if names := [phrases.get(name, name) for name in groupings]:
        yield (
            f"The {'saved' if summary.nested else 'selected'} model was also scored by grouped or blocked"
            " cross-validation of its training rows, with at most four folds."
            f" These folds were defined by {', and separately by '.join(names)}."
        )
    if any(summary.test.coverage.values()):
        method = "sets were computed by class-conditional" if summary.target.classes else "intervals were computed by"
        yield f"Prediction {method} conformal prediction (Vovk et al., 2005), calibrated on validation predictions."


def _describe_intervals(summary: Summary) -> Iterator[str]:
    test = summary.test
    unit = describe_split(summary.split, bool(summary.target.classes)).resampling_unit
    if not summary.has_intervals:
        yield f"No confidence interval could be computed from the test {unit} (n = {test.n_blocks:,})."
        return
    inflation = (
        ", with the variance multiplied by 1.5 because outer folds share training rows" if summary.nested else ""
    )
    yield (
        f"The 95% confidence intervals (CIs) were computed from {test.n_replicates:,} bootstrap resamples (Efron and"
        f" Tibshirani, 1993) of the {test.n_blocks:,} {unit} in the test data{inflation}."
    )
    is_user_score = summary.get_score().task is None
    user_scores = [summary.get_score().label] if is_user_score else []
    if summary.target.classes:
        yield (
            f"{'Built-in scores' if is_user_score else 'Scores'} have Wilson intervals (Wilson, 1927) at the effective"
            " sample size (Korn and Graubard, 1998), after rescaling to [0, 1]."
            " Paired differences between models use the method of variance"
            " estimates recovery (Zou and Donner, 2008) for confusion-matrix scores, or if one model's score is"
            f" constant over the resamples. Expanded percentile intervals (Hesterberg, 2014) are used for"
            f" {format_list([*user_scores, 'all other differences'])}."
        )
    else:
        source = (
            "" if summary.nested else ", whose pivot distribution was estimated from the test and validation residuals"
        )
        yield (
            f"The MSE, RMSE and MAE have studentized (bootstrap-t) intervals{source}. Expanded percentile intervals"
            f" (Hesterberg, 2014) are used for {format_list(['R²', *user_scores, 'paired differences'])}."
        )
    minimum = "" if is_user_score else " and its magnitude exceeded 0.1% of the selected model's error"
    yield (
        f"A difference was called significant if its CI excluded zero{minimum}, with no adjustment for multiple"
        " comparisons."
    )


def _describe_software(summary: Summary, version: str) -> str:
    versions = get_versions()
    libraries = [f"{label} {versions[name]}" for name, label in _LIBRARY_NAMES.items()]
    if summary.test.scores.keys() - MODELS.keys() or summary.split.external_splitter:
        libraries.append(f"scikit-learn {versions['scikit-learn']} (Pedregosa et al., 2011)")
    return (
        f"The analysis used knnpipe {version} on Python {versions['python']}, with {format_list(libraries)}. The random"
        f" seed was {summary.split.seed}."
    )
