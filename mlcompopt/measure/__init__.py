"""What a policy does to a build, and which of two results is better."""
