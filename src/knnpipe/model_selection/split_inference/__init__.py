"""Detection of dependence between rows (groups, time order or duplicates) that would make a random split leak."""
