"""The router beside SMG: placement on a real trace, CPU time, large fleets and memory."""
