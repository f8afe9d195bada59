"""Starting and stopping the replicas of deployments, as processes or as pods."""
