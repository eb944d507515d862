"""Settings as people type or paste them: YAML within limits, and quantities such as 32K."""
