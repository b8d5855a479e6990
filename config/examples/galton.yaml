# Predict a daughter's height from her parents' mean height, as in the Edinburgh lecture, on a predefined split.
name: galton
data: resources/galton_fixed_split.csv
target: childHeight
split_column: part
fold_column: fold
score: mse
models: [knn, linear, dummy]  # Without the learned k-NN, as in the lectures.
