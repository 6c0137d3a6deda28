"""Whole runs: configs, `train()`, run folders and reports."""
