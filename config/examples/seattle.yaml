# Forecast tomorrow's maximum temperature from the last five days, unscaled and relative to today's value.
name: seattle
data: resources/seattle-weather.csv
target: temp_max
time: date
lags: 5
test_size: 365
scalings: [none, relative]
metrics: [l1, l2]
