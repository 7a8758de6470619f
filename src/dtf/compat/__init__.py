"""Other tools' spellings, as thin adapters."""
