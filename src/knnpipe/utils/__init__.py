"""General utilities: files, threads, JIT compilation, text normalization and size limits."""
