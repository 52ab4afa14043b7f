"""What a table's columns mean: their names, their labels and numbers, and the check for those that nothing reads."""
