"""What a plan is described with: streams, operators, gathers and schedules, and how it is edited and checked."""
