"""What the user asks for (QConfig) and what a back end can run (BackendConfig)."""
