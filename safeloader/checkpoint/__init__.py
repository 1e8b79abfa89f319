"""The position in an epoch, the saved state's format, and the checks that a state fits a loader."""
