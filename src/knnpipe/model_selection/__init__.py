"""Score the candidates on each fold, select among them, and test the winners."""
