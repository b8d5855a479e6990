# Grouped cross-validation: sisters have the same parents, so no split may separate a family.
name: galton_families
data: resources/galton_daughters.csv
target: childHeight
features: [father, mother]
group: family
k_values: [1, 5, 15, 25, 51, 101, 151]
