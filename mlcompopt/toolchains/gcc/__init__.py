"""GCC: what it offers, and how a policy changes its commands."""
