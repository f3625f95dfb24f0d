"""Following the processes of a build, to see what they do or to change a command."""
