"""The executor interface, the inline executor, groups of actors, and what runs on an actor."""
