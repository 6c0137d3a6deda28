"""The RL operators, by role. They import no JAX themselves, so that tests of them start at once."""
