"""The entry points: they check arguments and choose units."""
