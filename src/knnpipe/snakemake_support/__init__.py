"""All that knows of Snakemake: starting it, naming work files, sizing jobs and publishing results."""
