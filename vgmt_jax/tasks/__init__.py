"""One class for each objective that a stage can name: its settings, checks, updates and metrics."""
