# Jobs run as threads of one process, so each costs milliseconds and libraries load once.
force-use-threads: true
scheduler: greedy
scheduler-subsample: 64
# The default, 100 per second, would double the time of a small run.
max-jobs-per-timespan: 10000/1s
# In a study, an experiment whose data are rejected must not stop the others.
keep-going: true
# knnpipe locks each experiment itself, and its lock ends with the process.
nolock: true
rerun-incomplete: true
# Checksums of every job's inputs would cost more than the jobs.
max-checksum-file-size: 0
