"""`--router-processes`: a supervisor, and the processes that serve its port."""
