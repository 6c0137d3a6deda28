"""A learner whose updates are shared among actors, which may be on several machines."""
