"""The trainer, its engines and its settings."""
