"""What every other part stands on: errors, files, random streams, and the ranks with their device."""
