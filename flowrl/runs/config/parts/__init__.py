"""The parts of `PlanConfig`. Each has its fields, its checks, and the `make_` methods that read them."""
