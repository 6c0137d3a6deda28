"""Config files for common envs, which `flowrl train --preset NAME` selects."""
