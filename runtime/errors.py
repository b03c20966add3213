"""Every error that semint raises on purpose. Each message names the cause and the remedy."""


class SemintError(Exception):
    """Base class: catch this to handle any refusal."""


class InputError(SemintError, ValueError):
    """An image, mask, table, configuration or argument cannot be used."""


class BundleError(SemintError, ValueError):
    """A bundle is missing, damaged or too new."""


class CheckpointError(SemintError, ValueError):
    """A weights file or training run is missing, damaged or of an unsupported kind."""


class EngineError(SemintError, RuntimeError):
    """An inference engine is unavailable, or failed."""


class EngineWarning(UserWarning):
    """A faster way of running was passed over: an engine that the bundle holds, or a batch size."""


class CalibrationError(SemintError, ValueError):
    """No guarantee can be given: the rows are too few or invalid, or the engine is not calibrated."""
