"""The error that is the user's to mend."""


class MechprobeError(Exception):
    """Bad input, or a request that can't be met. The message names the cause and the remedy."""
