"""From a raw table to arrays: value parsing, column types, type inference, and the resulting `Dataset`."""
