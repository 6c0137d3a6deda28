"""Configs, the files and presets that they are read from, and the settings that plans share."""
