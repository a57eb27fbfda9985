from command_line import fusewright  # noqa: F401
