"""The errors that the command line shows without a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


class MachineError(UserError):
    """The machine's disk, memory, files or processes failed. No module or policy is to blame."""
