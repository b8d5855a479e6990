# The libraries that knnpipe needs beside Snakemake. `--sdm conda` creates this environment and appends it to sys.path.
# Snakemake adds its own Python version, and rejects a file that lists python.
# The libraries are wheels: they load into Snakemake's interpreter, where conda's builds can clash with system libraries.
channels:
  - conda-forge
dependencies:
  - pip
  - pip:
      - beautifulsoup4>=4.13
      - filelock>=3.16
      - jinja2>=3.1
      - matplotlib>=3.11.2
      - numba>=0.68
      - numpy>=2.5.2
      - pandas>=3.0.6
      - pillow>=12.3
      - platformdirs>=4.3
      - psutil>=6
      - pyarrow>=26
      - pydantic>=2.14
      - pyreadstat>=1.3.7
      - python-calamine>=0.12
      - scikit-learn>=1.9.1
      - scipy>=1.18.1
      - threadpoolctl>=3.8
