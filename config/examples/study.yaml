# A study of two targets and three feature sets. comparison.html compares the six experiments.
name: study
data: resources/penguins.csv
target: [species, sex]
experiments:
  everything:
  bill: {features: [bill_length_mm, bill_depth_mm]}
  body: {features: [flipper_length_mm, body_mass_g]}
