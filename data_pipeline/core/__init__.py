"""What every layer uses: errors, warnings, options, progress and seeded randomness."""
