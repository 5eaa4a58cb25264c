"""DoFns and composite transforms: thin shells over `core`."""
