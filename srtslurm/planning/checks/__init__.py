"""From a recipe's raw points to valid ones, with every mistake found on the way."""
