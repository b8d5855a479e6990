"""The works that the report's methods section cites."""

import re

# By in-text citation. The entries follow APA style.
REFERENCES = {
    "Barnes et al., 1989": "Barnes, R. J., Dhanoa, M. S., & Lister, S. J. (1989). Standard normal variate"
    " transformation and de-trending of near-infrared diffuse reflectance spectra. Applied Spectroscopy, 43(5),"
    " 772–777.",
    "Breiman et al., 1984": "Breiman, L., Friedman, J. H., Olshen, R. A., & Stone, C. J. (1984). Classification and"
    " Regression Trees. Wadsworth.",
    "Cover and Hart, 1967": "Cover, T. M., & Hart, P. E. (1967). Nearest neighbor pattern classification. IEEE"
    " Transactions on Information Theory, 13(1), 21–27.",
    "Cressie, 1993": "Cressie, N. A. C. (1993). Statistics for Spatial Data (revised ed.). Wiley.",
    "Efron and Tibshirani, 1993": "Efron, B., & Tibshirani, R. J. (1993). An Introduction to the Bootstrap."
    " Chapman & Hall.",
    "Hastie and Tibshirani, 1986": "Hastie, T., & Tibshirani, R. (1986). Generalized additive models. Statistical"
    " Science, 1(3), 297–310.",
    "Hesterberg, 2014": "Hesterberg, T. (2014). What teachers should know about the bootstrap: Resampling in the"
    " undergraduate statistics curriculum. arXiv:1411.5279.",
    "Korn and Graubard, 1998": "Korn, E. L., & Graubard, B. I. (1998). Confidence intervals for proportions with"
    " small expected number of positive counts estimated from survey data. Survey Methodology, 24(2), 193–201.",
    "MacKay, 1992": "MacKay, D. J. C. (1992). Bayesian interpolation. Neural Computation, 4(3), 415–447.",
    "Pedregosa et al., 2011": "Pedregosa, F., Varoquaux, G., Gramfort, A., et al. (2011). Scikit-learn: Machine"
    " learning in Python. Journal of Machine Learning Research, 12, 2825–2830.",
    "Samworth, 2012": "Samworth, R. J. (2012). Optimal weighted nearest neighbour classifiers. The Annals of"
    " Statistics, 40(5), 2733–2763.",
    "Tsamardinos et al., 2018": "Tsamardinos, I., Greasidou, E., & Borboudakis, G. (2018). Bootstrapping the"
    " out-of-sample predictions for efficient and accurate cross-validation. Machine Learning, 107(12), 1895–1922.",
    "Varma and Simon, 2006": "Varma, S., & Simon, R. (2006). Bias in error estimation when using cross-validation"
    " for model selection. BMC Bioinformatics, 7, 91.",
    "Vovk et al., 2005": "Vovk, V., Gammerman, A., & Shafer, G. (2005). Algorithmic Learning in a Random World."
    " Springer.",
    "Wilson, 1927": "Wilson, E. B. (1927). Probable inference, the law of succession, and statistical inference."
    " Journal of the American Statistical Association, 22(158), 209–212.",
    "Zou and Donner, 2008": "Zou, G. Y., & Donner, A. (2008). Construction of confidence limits about effect"
    " measures: A general approach. Statistics in Medicine, 27(10), 1693–1702.",
}


def list_references(paragraphs: list[str]) -> list[str]:
    """Return, in alphabetical order, the full references that ``paragraphs`` cite as "(Author, year)".

    Semicolons separate the items within one pair of parentheses.
    """
    cited = {item for group in re.findall(r"\(([^()]*)\)", " ".join(paragraphs)) for item in group.split("; ")}
    return sorted(reference for citation, reference in REFERENCES.items() if citation in cited)
