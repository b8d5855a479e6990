# The Illinois lecture's task: forecast Cleveland's temperature from that of 83 cities on the previous five days.
# The data are not included. Supply a table with a row for each day, a date column, and a column for each city:
#   knnpipe run my_temperatures.csv --config config/examples/us_temperatures.yaml
name: us_temperatures
target: OHCLEVEL
time: date
ignore: date  # The lecture uses only lagged values, and no calendar features.
lags: 5
validation_size: 365
test_size: 365
scalings: [none, relative]
metrics: l2
weights: uniform
k_values: [1, 3, 5, 9, 11, 25]
