"""The pure functions of an update: the objective, its gradient, minibatches and the optimizers' steps."""
