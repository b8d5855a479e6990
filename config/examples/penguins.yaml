# Classify three species from numeric and categorical features with missing values. All other settings are defaults.
data: resources/penguins.csv
target: species
