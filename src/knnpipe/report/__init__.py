"""Render results as a summary, text, HTML pages and figures."""
