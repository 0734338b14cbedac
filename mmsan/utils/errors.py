"""The exceptions that end a command without a traceback."""


class UserError(Exception):
    """Names the file or value at fault and the fix. The command line exits with status 2."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a training run as Ctrl-C does."""


class DownloadError(UserError):
    """Pretrained weights or a dataset could not be downloaded."""
