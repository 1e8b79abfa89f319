"""Facts about a plan that the lint, the audit and the loader all ask for."""
