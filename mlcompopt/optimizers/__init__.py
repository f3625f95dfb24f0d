"""The ways to find a policy. Each asks for trials, and is told what they measured."""
