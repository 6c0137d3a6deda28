"""The harness behind throughput.py. The programs that it times are in contestants/."""
