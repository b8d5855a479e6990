# The settings of `snakemake --cores 8`. README.md in this directory describes every setting.
# Only data and target are required. The other lines show defaults or, if commented out, examples.

data: resources/penguins.csv
target: species                  # The column to predict. The task is inferred from it.
# name: my_run                   # The output directory is results/<name>/. The default is the data file's stem.

# Columns. By default, every column except identifiers and personal names is a feature.
# features: [bill_length_mm, bill_depth_mm]
# ignore: [year]

# Train-test split and cross-validation.
# test_size: 0.25                # A fraction or a number of rows.
# folds: 5                       # The number of folds, or loo for leave-one-out.
# group: island                  # No split separates a group. By default, group and time are inferred.
seed: 0

# Hyperparameter grid. There is one job for each combination of K, metric, scaling and fold.
# k_values: [1, 3, 5, 7, 9, 11, 15, 21, 25, 35, 51]
# metrics: [l1, l2, cosine]      # Also SciPy metrics, such as braycurtis, or module:function.
# scalings: [standard]           # Also minmax, robust, none, rank or pca10.
weights: [uniform, distance]
models: [knn, learned, linear, dummy]

# Model selection.
# score: balanced_accuracy       # By default, rmse or error. Also module:function, with greater_is_better.
rule: best                       # Or one_se: the largest K within one standard error of the best.

# Figures. A change here reruns only the figures and the report.
figure_formats: [svg, png]       # Also pdf and tiff.
# figure_style: ggplot
