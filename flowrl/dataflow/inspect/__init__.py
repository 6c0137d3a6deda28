"""Shows a plan or a run: drawings, the profile, the bottleneck and the trace."""
