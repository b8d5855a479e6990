"""Readers that convert a file or data frame to a `Table` of unparsed Arrow columns."""
