"""The Singer protocol: messages, catalog, selection and state."""
