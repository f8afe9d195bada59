"""Histogram buckets. Routers and workers use the same ones, so that their latencies can be compared."""

#: In seconds. The short ones are for inter-token latency, and the long ones for everything else.
SHORT_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 10.0)
LONG_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 60.0, 180.0, 600.0, 1800.0)
