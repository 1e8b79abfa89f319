"""The stages that safeloader adds to torchdata's."""
