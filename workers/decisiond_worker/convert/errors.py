class CheckpointError(Exception):
    """The checkpoint cannot be converted. The message names the file and the cause."""
