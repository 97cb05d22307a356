"""The passes that turn a traced graph into one that is ready to be scheduled."""
