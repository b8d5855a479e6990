# The true function is known, so the error can be decomposed into noise, bias² and variance.
data: resources/teaching.csv
target: y
truth: true_y
score: mse
metrics: [l1, l2]
k_values: [1, 2, 3, 5, 7, 11, 15, 25, 51, 101]
models: [knn, linear, dummy]  # Without the learned k-NN, as in the lectures.
