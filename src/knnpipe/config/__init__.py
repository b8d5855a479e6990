"""Validation of the user's flat config into a `Config` with one section for each stage of the pipeline."""
