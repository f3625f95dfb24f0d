"""The capture that watches the user's own build, and the replay of what it saw."""
